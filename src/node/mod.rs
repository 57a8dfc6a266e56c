//! A node: claims due ticks, attends the attempts that it wins, and drains when asked.
//!
//! It reaches the machine only through [`Host`], the store only through [`Session`], and commands
//! only through [`Launcher`], so a simulation can run it unchanged.

mod answer;
mod attempt;
mod burst;
mod claim;
mod membership;
mod relay;
mod report;
mod rush;
mod scheduler;
mod slots;
mod spawns;

use crate::handler::Launcher;
use crate::host::Host;
use crate::lease::Session;
use crate::model::{Identity, JobDef};
use crate::store::StoreError;
use scheduler::{Event, Scheduler};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub struct Parts {
    pub session: Arc<Session>,
    /// Where Rust handlers and HTTP requests run: apart from the session's host, so that none can
    /// delay a renewal.
    pub handler_host: Arc<dyn Host>,
    pub launcher: Arc<dyn Launcher>,
    pub identity: Arc<Identity>,
    /// Identifies this boot of the host, and is never 0.
    pub boot: u64,
}

/// What a reload may change.
#[derive(Clone, Default)]
pub struct Workload {
    pub jobs: Vec<Arc<JobDef>>,
    pub labels: Vec<String>,
    pub max_concurrent: Option<usize>,
}

/// What the scheduler, its attempts and its owner share.
struct Shared {
    parts: Parts,
    events: UnboundedSender<Event>,
    became_ready: CancellationToken,
    can_claim: AtomicBool,
    /// The epoch that has been opened for claims.
    opened: AtomicI64,
    /// How many attempts' tasks have yet to run, or are storing an outcome.
    busy_attempts: AtomicUsize,
    draining: CancellationToken,
    aborting: CancellationToken,
    /// Pings on their way, which a drain gives a little time.
    errands: TaskTracker,
}

#[derive(Clone)]
pub struct Control(Arc<Shared>);

/// The future is the node. It ends after a drain, or if the store has a newer format.
pub fn new(
    parts: Parts,
    workload: Workload,
) -> (Control, impl Future<Output = Result<(), StoreError>> + Send) {
    let (events, inbox) = unbounded_channel();
    let shared = Arc::new(Shared {
        parts,
        events,
        became_ready: CancellationToken::new(),
        can_claim: AtomicBool::new(false),
        opened: AtomicI64::new(0),
        busy_attempts: AtomicUsize::new(0),
        draining: CancellationToken::new(),
        aborting: CancellationToken::new(),
        errands: TaskTracker::new(),
    });
    // On this thread, whose heap has the gaps that reading the job list left.
    (Control(shared.clone()), Scheduler::new(shared, workload).run(inbox))
}

impl Control {
    /// Completes when the node can claim for the first time.
    pub async fn ready(&self) {
        self.0.became_ready.cancelled().await;
    }

    pub fn can_claim(&self) -> bool {
        self.0.can_claim.load(Ordering::Relaxed)
    }

    /// Stops claiming. Running attempts go on, and their leases are renewed.
    pub fn drain(&self) {
        self.0.draining.cancel();
        self.0.send(Event::Stirred);
    }

    /// Drains, and cancels the running attempts.
    pub fn abort(&self) {
        self.0.aborting.cancel();
        self.drain();
    }

    pub fn reload(&self, workload: Workload) {
        self.0.send(Event::Reload(workload));
    }
}

impl Shared {
    fn host(&self) -> &Arc<dyn Host> {
        &self.parts.session.host
    }

    fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// Runs `task` and hands its result to the scheduler.
    fn spawn(self: &Arc<Self>, task: impl Future<Output = Event> + Send + 'static) {
        let shared = self.clone();
        self.host()
            .spawn(Box::pin(futures_util::FutureExt::map(task, move |event| shared.send(event))));
    }
}
