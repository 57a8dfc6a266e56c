//! The guardian process. Its threads are apart so that nothing can hold up the one that kills:
//! not a node that stopped reading, and not a spawn that hangs on a dead mount.

use super::tree::{self, Tree};
use super::wire::{self, End, Mark, Order, Report, Spawn};
use super::{NAME, spawn};
use crate::handler::Limits;
use crate::os;
use crate::time::Moment;
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, wait};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Sleeps do not count suspend, so none is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// How often processes that are expected to end are looked for.
const POLL: Duration = Duration::from_millis(20);
/// What is left between SIGTERM and SIGKILL once the node is gone.
const ORPHAN_GRACE: Duration = Duration::from_millis(250);
/// With more commands waiting, reports are gathered: waking the node for each costs a tenth of a spawn.
const BUSY: usize = 8;
const BUSY_PAUSE: Duration = Duration::from_millis(15);
/// Output that cannot be handed to the node for this long is closed.
const PIPE_PATIENCE: Duration = Duration::from_secs(5);
/// Clears the guardian's own mark. Attempts' marks are higher.
const NO_MARK: Mark = u32::MAX as Mark;

struct Attempt {
    tree: Tree,
    limits: Limits,
    begun: bool,
    leader: Option<i32>,
    status: Option<i32>,
    stopped: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    unspawned: AtomicUsize,
    reports: mpsc::Sender<(Report, Option<OwnedFd>)>,
}

#[derive(Default)]
struct State {
    attempts: HashMap<Mark, Attempt>,
    node_is_gone: bool,
    /// When the watcher will next look unasked.
    looks_at: Moment,
}

pub fn serve(socket: UnixStream) -> ! {
    // A guardian that is half dead is worse than none: the node takes over when it exits.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("the job guardian {panic}");
        std::process::abort()
    }));
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).expect("the socket is open");
    os::become_reaper(NAME);
    // Only the thread that reaps takes it. Any other would be woken for nothing.
    os::set_blocked(libc::SIGCHLD, true);
    let (reports, unsent) = mpsc::channel();
    let (spawns, unspawned) = unbounded_channel();
    let shared = Arc::new(Shared {
        state: Mutex::default(),
        changed: Condvar::new(),
        unspawned: AtomicUsize::new(0),
        reports,
    });
    thread::scope(|threads| {
        threads.spawn(|| shared.obey(&socket, spawns));
        threads.spawn(|| shared.report(&socket, unsent));
        threads.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime starts").block_on(shared.spawn_and_reap(unspawned))
        });
        shared.watch()
    })
}

impl Shared {
    fn obey(&self, socket: &UnixStream, spawns: UnboundedSender<(Mark, Box<Spawn>)>) {
        while let Ok((order, _)) = wire::receive(socket) {
            let mut state = self.state.lock().unwrap();
            let limits = match order {
                Order::Spawn(mark, spawn, limits) => {
                    let tree = Tree { mark, groups: Vec::new() };
                    let attempt = Attempt {
                        tree,
                        limits,
                        begun: false,
                        leader: None,
                        status: None,
                        stopped: false,
                    };
                    state.attempts.insert(mark, attempt);
                    self.unspawned.fetch_add(1, Ordering::Relaxed);
                    let _ = spawns.send((mark, spawn));
                    limits
                }
                Order::Limit(mark, limits) => {
                    state.attempts.entry(mark).and_modify(|attempt| attempt.limits = limits);
                    limits
                }
                Order::Signal(mark, number) => {
                    let leader = state.attempts.get(&mark).and_then(|attempt| attempt.leader);
                    if let Some((group, signal)) = leader.zip(Signal::from_named_raw(number)) {
                        tree::signal_group(group, signal);
                    }
                    continue;
                }
            };
            if limits.stop_at < state.looks_at {
                self.changed.notify_one();
            }
        }
        let (mut state, now) = (self.state.lock().unwrap(), os::uptime());
        state.node_is_gone = true;
        for Attempt { limits, .. } in state.attempts.values_mut() {
            *limits = Limits {
                start_by: now,
                stop_at: now,
                kill_at: limits.kill_at.min(now + ORPHAN_GRACE),
            };
        }
        self.changed.notify_one();
    }

    fn report(&self, socket: &UnixStream, unsent: mpsc::Receiver<(Report, Option<OwnedFd>)>) {
        while let Ok(first) = unsent.recv() {
            let ready = std::iter::once(first).chain(unsent.try_iter()).take(wire::MOST_REPORTS);
            let (reports, pipes): (Vec<_>, Vec<_>) = ready.unzip();
            deliver(socket, &reports, pipes.into_iter().flatten().collect());
            if reports.len() < wire::MOST_REPORTS && self.unspawned.load(Ordering::Relaxed) > BUSY {
                thread::sleep(BUSY_PAUSE);
            }
        }
    }

    /// One thread does both, so a child is never reaped before its id is known.
    async fn spawn_and_reap(&self, mut spawns: UnboundedReceiver<(Mark, Box<Spawn>)>) {
        // Handlers, not SIG_IGN, which commands would inherit. It outlives a stop of the whole service.
        let handled = [
            SignalKind::terminate(),
            SignalKind::interrupt(),
            SignalKind::hangup(),
            SignalKind::pipe(),
        ];
        let _survived = handled.map(signal);
        let mut child_ended = signal(SignalKind::child()).expect("SIGCHLD can be handled");
        os::set_blocked(libc::SIGCHLD, false);
        let mut leaders = HashMap::new();
        loop {
            tokio::select! {
                Some((mark, spawn)) = spawns.recv() => leaders.extend(self.start(mark, *spawn).map(|pid| (pid, mark))),
                _ = child_ended.recv() => {}
            }
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if let Some(mark) = leaders.remove(&pid.as_raw_pid()) {
                    self.leader_ended(mark, status.as_raw());
                }
            }
        }
    }

    fn start(&self, mark: Mark, spawn: Spawn) -> Option<i32> {
        self.unspawned.fetch_sub(1, Ordering::Relaxed);
        let mut state = self.state.lock().unwrap();
        let attempt = state.attempts.get_mut(&mark)?;
        if os::uptime() >= attempt.limits.start_by.min(attempt.limits.stop_at) {
            self.end(&mut state, mark, End::TooLateToStart);
            return None;
        }
        attempt.begun = true;
        drop(state);
        os::set_mark(mark);
        let started = spawn::start(spawn);
        os::set_mark(NO_MARK);
        let mut state = self.state.lock().unwrap();
        let (pid, output) = started.map_err(|end| self.end(&mut state, mark, end)).ok()?;
        let attempt = state.attempts.get_mut(&mark)?;
        attempt.leader = Some(pid);
        attempt.tree.groups.push(pid);
        let _ = self
            .reports
            .send((Report::Started { mark, pid, has_output: output.is_some() }, output));
        Some(pid)
    }

    fn leader_ended(&self, mark: Mark, status: i32) {
        let mut state = self.state.lock().unwrap();
        let Some(attempt) = state.attempts.get_mut(&mark) else { return };
        attempt.status = Some(status);
        match attempt.normal_end() {
            Some(end) => self.end(&mut state, mark, end),
            None => self.changed.notify_one(),
        }
    }

    fn end(&self, state: &mut State, mark: Mark, end: End) {
        state.attempts.remove(&mark);
        let _ = self.reports.send((Report::Ended(mark, end), None));
    }

    fn watch(&self) -> ! {
        let mut state = self.state.lock().unwrap();
        while !(state.node_is_gone && state.attempts.is_empty()) {
            let now = os::uptime();
            let (mut ended, mut trees, mut looks_at) =
                (Vec::new(), Vec::new(), now + LONGEST_SLEEP);
            for (&mark, attempt) in &mut state.attempts {
                let Limits { stop_at, kill_at, .. } = attempt.limits;
                if let Some(end) = attempt.normal_end() {
                    ended.push((mark, end));
                } else if !attempt.begun && now >= stop_at {
                    ended.push((mark, End::TooLateToStart));
                } else if now >= kill_at {
                    attempt.stopped = true;
                    trees.push((attempt.tree.clone(), Some(Signal::KILL)));
                } else if now >= stop_at && !std::mem::replace(&mut attempt.stopped, true) {
                    trees.push((attempt.tree.clone(), Some(Signal::TERM)));
                } else if attempt.stopped && attempt.status.is_some() {
                    trees.push((attempt.tree.clone(), None));
                }
                let is_ending = attempt.status.is_some() || now >= kill_at;
                let limit = if attempt.stopped { kill_at } else { stop_at };
                looks_at = looks_at.min(if is_ending { now + POLL } else { Moment::NEVER });
                looks_at = looks_at.min(if limit > now { limit } else { Moment::NEVER });
            }
            ended.into_iter().for_each(|(mark, end)| self.end(&mut state, mark, end));
            if !trees.is_empty() {
                drop(state);
                let gone = tree::sweep(&mut trees);
                state = self.state.lock().unwrap();
                for ((tree, _), gone) in trees.into_iter().zip(gone) {
                    let Some(attempt) = state.attempts.get_mut(&tree.mark) else { continue };
                    match attempt.status {
                        Some(status) if gone => {
                            self.end(&mut state, tree.mark, End::Exited { status, stopped: true })
                        }
                        _ if tree.groups.is_empty() => {}
                        _ => attempt.tree = tree,
                    }
                }
                // Whatever changed during the sweep woke nobody.
                looks_at = looks_at.min(now + POLL);
            }
            state.looks_at = looks_at;
            state = self.changed.wait_timeout(state, looks_at.since(os::uptime())).unwrap().0;
        }
        // SAFETY: it only ends the process. `exit` would run destructors of a program that never began.
        unsafe { libc::_exit(0) }
    }
}

/// Linux refuses descriptors while too many of the user's are unread, as when the node is frozen.
/// The reports must arrive all the same, or their attempts would never end.
fn deliver(socket: &UnixStream, reports: &[Report], mut pipes: Vec<OwnedFd>) {
    let gives_up_at = os::uptime() + PIPE_PATIENCE;
    while wire::send(socket, &reports, &pipes)
        .is_err_and(|error| Errno::from_io_error(&error) != Some(Errno::PIPE))
        && !pipes.is_empty()
    {
        thread::sleep(POLL);
        if os::uptime() > gives_up_at {
            pipes.clear();
        }
    }
}

impl Attempt {
    /// An attempt that nobody stopped is over when its group is empty. Daemons that left it stay.
    fn normal_end(&self) -> Option<End> {
        let status = self
            .status
            .filter(|_| !self.stopped && self.leader.is_some_and(tree::group_is_empty))?;
        Some(End::Exited { status, stopped: false })
    }
}
