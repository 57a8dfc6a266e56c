//! The node's side of the guardian: starts it, passes orders, and takes over if it dies.

use super::tree::{self, Tree};
use super::wire::{self, End, Mark, Order, Report, Spawn};
use super::{NAME, SOCKET_VARIABLE};
use crate::handler::Limits;
use crate::os;
use futures_util::FutureExt;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit, setsid};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::task::{self, Poll};
use std::thread;
use std::time::Duration;
use tokio::sync::oneshot;

/// The limit on open files that commands get. The node needs more: one for each running command.
static ORIGINAL_FILE_LIMIT: LazyLock<Rlimit> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
});

/// The process is started when it is first needed, and again after it has died.
pub struct Guardian {
    /// Variables that it is not given.
    hidden: Vec<OsString>,
    shares_stdio: bool,
    link: Mutex<Option<Link>>,
}

#[derive(Clone)]
struct Link {
    orders: mpsc::Sender<Order>,
    roll: Arc<Roll>,
}

/// What one guardian process has been asked to run.
struct Roll {
    pid: Option<Pid>,
    /// `None` once the process has died.
    attempts: Mutex<Option<HashMap<Mark, Waiting>>>,
    unstarted: AtomicUsize,
}

struct Waiting {
    group: Option<i32>,
    output: Option<oneshot::Sender<OwnedFd>>,
    end: oneshot::Sender<End>,
}

/// A command under the guardian.
pub struct Watched {
    mark: Mark,
    link: Option<Link>,
    end: oneshot::Receiver<End>,
}

impl Guardian {
    pub fn new(hidden: Vec<OsString>, shares_stdio: bool) -> Guardian {
        Guardian { hidden, shares_stdio, link: Mutex::default() }
    }

    /// Starts the process now, so that the first command does not wait for it.
    pub fn warm_up(&self) -> io::Result<()> {
        self.link().map(drop)
    }

    pub fn backlog(&self) -> usize {
        self.link
            .lock()
            .unwrap()
            .as_ref()
            .map_or(0, |link| link.roll.unstarted.load(Ordering::Relaxed))
    }

    /// Also returns where the read end of the command's output will arrive.
    pub fn spawn(&self, spawn: Spawn, limits: Limits) -> (Watched, oneshot::Receiver<OwnedFd>) {
        // Far above any real limit on locks, and below "unlimited".
        let mark = uuid::Uuid::new_v4().as_u64_pair().1 >> 3 | 1 << 61;
        let ((output, pipe), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let link = match self.link() {
            Ok(link) => link,
            Err(error) => {
                let _ = end
                    .send(End::CannotStart(126, format!("cannot start the job guardian: {error}")));
                return (Watched { mark, link: None, end: ended }, pipe);
            }
        };
        match &mut *link.roll.attempts.lock().unwrap() {
            Some(attempts) => {
                attempts.insert(mark, Waiting { group: None, output: Some(output), end });
                link.roll.unstarted.fetch_add(1, Ordering::Relaxed);
                let _ = link.orders.send(Order::Spawn(mark, Box::new(spawn), limits));
            }
            None => drop(end.send(End::TooLateToStart)),
        }
        (Watched { mark, link: Some(link), end: ended }, pipe)
    }

    fn link(&self) -> io::Result<Link> {
        let mut link = self.link.lock().unwrap();
        link.take_if(|link| link.roll.attempts.lock().unwrap().is_none());
        match &*link {
            Some(link) => Ok(link.clone()),
            None => Ok(link.insert(self.start()?).clone()),
        }
    }

    fn start(&self) -> io::Result<Link> {
        if std::env::var_os(SOCKET_VARIABLE).is_some() {
            return Err(io::Error::other("solocron is not linked into the executable itself"));
        }
        let (socket, theirs) = UnixStream::pair()?;
        let (descriptor, file_limit) = (theirs.as_raw_fd(), *ORIGINAL_FILE_LIMIT);
        let mut command = Command::new(os::own_executable()?);
        command
            .arg0(OsStr::from_bytes(NAME.to_bytes()))
            .env(SOCKET_VARIABLE, descriptor.to_string());
        for name in &self.hidden {
            command.env_remove(name);
        }
        if !self.shares_stdio {
            command.stdin(Stdio::null()).stdout(Stdio::null());
        }
        // SAFETY: between fork and exec it makes only system calls, on a descriptor that is open.
        unsafe {
            command.pre_exec(move || {
                setsid()?;
                setrlimit(Resource::Nofile, file_limit)?;
                Ok(rustix::io::fcntl_setfd(
                    BorrowedFd::borrow_raw(descriptor),
                    rustix::io::FdFlags::empty(),
                )?)
            });
        }
        let child = command.spawn()?;
        let attempts = Mutex::new(Some(HashMap::new()));
        let roll = Arc::new(Roll {
            pid: Pid::from_raw(child.id() as i32),
            attempts,
            unstarted: AtomicUsize::new(0),
        });
        let (orders, unsent) = mpsc::channel::<Order>();
        let writer = socket.try_clone()?;
        thread::Builder::new().name("guardian-orders".into()).spawn(move || {
            let _ = unsent.into_iter().try_for_each(|order| wire::send(&writer, &order, &[]));
            writer.shutdown(std::net::Shutdown::Write)
        })?;
        let listener = roll.clone();
        thread::Builder::new()
            .name("guardian-reports".into())
            .spawn(move || listener.listen(&socket, child))?;
        Ok(Link { orders, roll })
    }
}

impl Roll {
    fn note(&self, report: Report, pipes: &mut impl Iterator<Item = OwnedFd>) {
        let pipe = matches!(report, Report::Started { has_output: true, .. })
            .then(|| pipes.next())
            .flatten();
        let mut attempts = self.attempts.lock().unwrap();
        let attempts = attempts.as_mut().expect("only this thread closes the roll");
        let (Report::Started { mark, .. } | Report::Ended(mark, _)) = report;
        let Some(waiting) = attempts.get_mut(&mark) else { return };
        if let Some(output) = waiting.output.take() {
            self.unstarted.fetch_sub(1, Ordering::Relaxed);
            let _ = pipe.map(|pipe| output.send(pipe));
        }
        match report {
            Report::Started { pid, .. } => waiting.group = Some(pid),
            Report::Ended(_, end) => {
                drop(attempts.remove(&mark).map(|waiting| waiting.end.send(end)))
            }
        }
    }

    fn listen(&self, socket: &UnixStream, mut child: Child) {
        while let Ok((reports, pipes)) = wire::receive::<Vec<Report>>(socket) {
            let mut pipes = pipes.into_iter();
            reports.into_iter().for_each(|report| self.note(report, &mut pipes));
        }
        let orphans = self.attempts.lock().unwrap().take().unwrap_or_default();
        self.unstarted.store(0, Ordering::Relaxed);
        let tree = |(&mark, waiting): (&Mark, &Waiting)| {
            (Tree { mark, groups: waiting.group.into_iter().collect() }, Some(Signal::KILL))
        };
        let mut trees: Vec<_> = orphans.iter().map(tree).collect();
        while !trees.is_empty() && tree::sweep(&mut trees).contains(&false) {
            thread::sleep(Duration::from_millis(10));
        }
        orphans.into_values().for_each(|waiting| drop(waiting.end.send(End::GuardianDied)));
        let _ = child.wait();
    }
}

impl Watched {
    pub fn limit(&self, limits: Limits) {
        self.order(Order::Limit(self.mark, limits));
        if let Some(link) = self.link.as_ref().filter(|_| os::uptime() >= limits.stop_at) {
            // In case it is the guardian that is frozen.
            let _ = link.roll.pid.map(|pid| kill_process(pid, Signal::CONT));
        }
    }

    pub fn signal(&self, signal: i32) {
        self.order(Order::Signal(self.mark, signal));
    }

    fn order(&self, order: Order) {
        let _ = self.link.as_ref().map(|link| link.orders.send(order));
    }

    pub fn poll_end(&mut self, cx: &mut task::Context) -> Poll<End> {
        self.end.poll_unpin(cx).map(|end| end.unwrap_or(End::GuardianDied))
    }
}
