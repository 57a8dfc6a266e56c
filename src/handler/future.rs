//! Work that is a future: Rust handlers and HTTP requests.

use super::{Exit, Limits, Running, SharedOutput};
use crate::host::Host;
use crate::model::{Action, Context, Fenced, Grant};
use crate::time::Moment;
use futures_util::FutureExt;

use futures_util::task::AtomicWaker;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use tokio_util::sync::CancellationToken;

/// What the work's task shares with the attempt that attends it.
pub struct Leash {
    host: Arc<dyn Host>,
    kill_at: AtomicI64,
    worker: AtomicWaker,
    attendant: AtomicWaker,
    state: Mutex<State>,
    output: Option<SharedOutput>,
}

enum State {
    Unstarted,
    Running(CancellationToken),
    Ended(Exit, Moment),
}

/// Work that is still to be spawned. Its task is made on the thread that will run and free it.
pub struct Launch {
    leash: EndOnDrop,
    grant: Grant,
    start_by: Moment,
}

/// Reports for a task that is dropped before it has.
struct EndOnDrop(Arc<Leash>);

/// The work runs on `host` once its [`Launch`] is given to [`spawn_all`].
pub fn prepare(host: &Arc<dyn Host>, grant: Grant, limits: Limits) -> (Arc<Leash>, Launch) {
    let leash = Arc::new(Leash {
        host: host.clone(),
        kill_at: AtomicI64::new(limits.kill_at.0),
        worker: AtomicWaker::new(),
        attendant: AtomicWaker::new(),
        state: Mutex::new(State::Unstarted),
        output: matches!(grant.job.action, Action::Http(_)).then(SharedOutput::default),
    });
    (leash.clone(), Launch { leash: EndOnDrop(leash), grant, start_by: limits.start_by })
}

/// Wakes the runtime's thread once, rather than for each task.
pub fn spawn_all(host: &Arc<dyn Host>, launches: Vec<Launch>) {
    if !launches.is_empty() {
        let runtime = host.clone();
        let spawn = move |launch: Launch| runtime.spawn(Box::pin(launch.run()));
        host.spawn(Box::pin(async move { launches.into_iter().for_each(spawn) }));
    }
}

impl Launch {
    async fn run(self) {
        let (leash, cancellation) = (&self.leash.0, CancellationToken::new());
        match &mut *leash.state.lock().unwrap() {
            state @ State::Unstarted => *state = State::Running(cancellation.clone()),
            _ => return,
        }
        if leash.host.now() >= self.start_by {
            return leash.end(Exit::NotStarted);
        }
        let (job, context) = (
            self.grant.job.clone(),
            Context { grant: self.grant, cancellation: cancellation.clone() },
        );
        let work = async {
            match &job.action {
                Action::Function(function) => match function(context).await {
                    Ok(()) => Exit::Succeeded { exit_code: None },
                    Err(error) if error.is::<Fenced>() => Exit::Fenced,
                    Err(error) => Exit::failed(error.to_string()),
                },
                #[cfg(feature = "http")]
                Action::Http(request) => {
                    let output = leash.output.clone().unwrap_or_default();
                    Box::pin(super::http::call(request, context, output)).await
                }
                _ => Exit::NotStarted,
            }
        };
        // The work is dropped with this statement: its destructors are part of the attempt.
        let exit = leash.run(std::pin::pin!(work), &cancellation).await;
        leash.end(exit);
    }
}

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let exit = match *self.0.state.lock().unwrap() {
            State::Unstarted => Exit::NotStarted,
            State::Running(_) => {
                Exit::Unanswered { reason: "the handler's runtime shut down".into() }
            }
            State::Ended(..) => return,
        };
        self.0.end(exit);
    }
}

impl Leash {
    fn end(&self, exit: Exit) {
        *self.state.lock().unwrap() = State::Ended(exit, self.host.now());
        // The waker would keep the ended task's memory.
        self.worker.take();
        self.attendant.wake();
    }

    async fn run(
        &self,
        work: std::pin::Pin<&mut impl Future<Output = Exit>>,
        cancellation: &CancellationToken,
    ) -> Exit {
        let mut work = AssertUnwindSafe(work).catch_unwind();
        let result = std::future::poll_fn(|cx| {
            self.worker.register(cx.waker());
            // Checked on every poll: after a freeze, the work must not get one more step.
            if self.host.now() >= Moment(self.kill_at.load(Ordering::SeqCst)) {
                cancellation.cancel();
                return Poll::Ready(None);
            }
            work.poll_unpin(cx).map(Some)
        });
        match result.await {
            Some(Ok(Exit::Fenced)) => Exit::Fenced,
            Some(Ok(exit)) if !cancellation.is_cancelled() => exit,
            Some(Err(panic)) if !cancellation.is_cancelled() => {
                let text = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                Exit::failed(format!("panicked: {}", text.unwrap_or("no message")))
            }
            _ => Exit::Stopped { exit_code: None },
        }
    }
}

impl Running for Arc<Leash> {
    fn limit(&mut self, limits: Limits) {
        let now = self.host.now();
        self.kill_at.store(limits.kill_at.0, Ordering::SeqCst);
        if now >= limits.stop_at {
            match &mut *self.state.lock().unwrap() {
                state @ State::Unstarted => *state = State::Ended(Exit::NotStarted, now),
                State::Running(cancellation) => cancellation.cancel(),
                State::Ended(..) => {}
            }
        }
        if now >= limits.kill_at {
            self.worker.wake();
        }
    }

    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit> {
        match &mut *self.state.lock().unwrap() {
            State::Ended(exit, _) => Poll::Ready(std::mem::replace(exit, Exit::NotStarted)),
            _ => {
                self.attendant.register(cx.waker());
                Poll::Pending
            }
        }
    }

    fn ended_at(&self) -> Option<Moment> {
        match *self.state.lock().unwrap() {
            State::Ended(_, at) => Some(at),
            _ => None,
        }
    }

    fn output(&self) -> Option<&SharedOutput> {
        self.output.as_ref()
    }
}
