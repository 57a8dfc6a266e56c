//! A node's process, which can freeze and crash, and its guardian, which does neither.

use super::{Step, World, sleep};
use crate::handler::{Exit, Launcher, Limits, Running};
use crate::host::Host;
use crate::model::{Command, Context};
use crate::time::{Moment, micros};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Waker};
use std::time::Duration;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

const BEAT: Duration = Duration::from_millis(200);

pub struct Machine {
    world: Arc<World>,
    uptime_at_beginning: i64,
    /// How fast its clock runs.
    rate: f64,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_dead: bool,
    /// While it is frozen, the tasks to wake when it thaws.
    frozen: Option<Vec<Waker>>,
}

impl Machine {
    pub fn new(world: &Arc<World>) -> Arc<Machine> {
        let (uptime_at_beginning, rate) =
            (world.between(1e6, 1e12) as i64, world.between(0.99, 1.01));
        Arc::new(Machine { world: world.clone(), uptime_at_beginning, rate, state: Arc::default() })
    }

    pub fn freeze(&self) {
        self.state.lock().unwrap().frozen.get_or_insert_default();
    }

    pub fn thaw(&self) {
        let wakers = self.state.lock().unwrap().frozen.take();
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    pub fn crash(&self) {
        self.state.lock().unwrap().is_dead = true;
    }

    pub fn is_dead(&self) -> bool {
        self.state.lock().unwrap().is_dead
    }
}

impl Host for Machine {
    fn now(&self) -> Moment {
        Moment(
            self.uptime_at_beginning
                + (micros(self.world.began.elapsed()) as f64 * self.rate) as i64,
        )
    }

    fn random(&self) -> u64 {
        self.world.random.lock().unwrap().u64(..)
    }

    fn spawn(&self, mut task: BoxFuture<'static, ()>) {
        let (state, mut polls) = (self.state.clone(), (Instant::now(), 0));
        let task = tokio::spawn(std::future::poll_fn(move |cx| {
            // Paused time stands still while a task spins, so the test would never end.
            polls = if polls.0 == Instant::now() {
                (polls.0, polls.1 + 1)
            } else {
                (Instant::now(), 0)
            };
            assert!(polls.1 < 100_000, "a task spins");
            match &mut *state.lock().unwrap() {
                State { is_dead: true, .. } => return Poll::Pending,
                State { frozen: Some(wakers), .. } => {
                    wakers.push(cx.waker().clone());
                    return Poll::Pending;
                }
                _ => {}
            }
            task.poll_unpin(cx)
        }));
        let world = self.world.clone();
        tokio::spawn(task.map(move |ended| world.has_panicked.fetch_or(ended.is_err(), Relaxed)));
    }
}

/// Runs commands of the form `SHORTEST LONGEST FAILURE_RATE`, with times in seconds. Half of them
/// ignore SIGTERM.
pub struct SimulatedGuardian(pub Arc<Machine>);

struct Process {
    limits: Arc<(Mutex<Limits>, Notify)>,
    exit: oneshot::Receiver<Exit>,
}

impl Launcher for SimulatedGuardian {
    fn launch(&self, command: &Command, context: &Context, limits: Limits) -> Box<dyn Running> {
        let numbers: Vec<f64> =
            command.argv[2].split(' ').map(|number| number.parse().unwrap()).collect();
        let (limits, (report, exit)) =
            (Arc::new((Mutex::new(limits), Notify::new())), oneshot::channel());
        let running =
            run(self.0.clone(), numbers.try_into().unwrap(), context.clone(), limits.clone());
        tokio::spawn(running.map(|exit| report.send(exit)));
        Box::new(Process { limits, exit })
    }

    fn backlog(&self) -> usize {
        0
    }
}

async fn run(
    machine: Arc<Machine>,
    [shortest, longest, failure_rate]: [f64; 3],
    context: Context,
    limits: Arc<(Mutex<Limits>, Notify)>,
) -> Exit {
    let world = &machine.world;
    sleep(world.between(0.0, 0.005)).await;
    if machine.now() >= limits.0.lock().unwrap().start_by || machine.is_dead() {
        return Exit::NotStarted;
    }
    world.note(Step::Start, &context);
    let (ends_at, ignores_term) = (
        world.now() + Duration::from_secs_f64(world.between(shortest, longest)),
        world.chance(0.5),
    );
    loop {
        let Limits { stop_at, kill_at, .. } = *limits.0.lock().unwrap();
        let dies_at = if ignores_term { kill_at } else { stop_at };
        if machine.now() >= dies_at || machine.is_dead() {
            world.note(Step::Beat, &context);
            return Exit::Stopped { exit_code: None };
        }
        if world.now() >= ends_at {
            let fails = world.chance(failure_rate);
            world.note(if fails { Step::Fail } else { Step::Succeed }, &context);
            return if fails {
                Exit::failed("by chance")
            } else {
                Exit::Succeeded { exit_code: Some(0) }
            };
        }
        let _ = tokio::time::timeout(
            BEAT.min(dies_at.since(machine.now())).min(ends_at.since(world.now())),
            limits.1.notified(),
        )
        .await;
    }
}

impl Running for Process {
    fn limit(&mut self, limits: Limits) {
        *self.limits.0.lock().unwrap() = limits;
        self.limits.1.notify_one();
    }

    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit> {
        self.exit.poll_unpin(cx).map(Result::unwrap)
    }
}
