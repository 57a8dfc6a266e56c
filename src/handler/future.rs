//! Work that is a future: Rust handlers and HTTP requests.

use super::{Exit, Limits, Running, SharedOutput};
use crate::host::Host;
use crate::model::{Context, Fenced, Function};
use crate::time::Moment;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use tokio_util::sync::CancellationToken;

/// What the work's task shares with the attempt that attends it.
struct Leash {
    host: Arc<dyn Host>,
    kill_at: AtomicI64,
    worker: AtomicWaker,
    attendant: AtomicWaker,
    state: Mutex<State>,
    output: Option<SharedOutput>,
}

enum State {
    Running(CancellationToken),
    Ended(Exit, Moment),
}

/// Reports for a task that is dropped before it has.
struct Report(Arc<Leash>);

pub fn call(
    host: &Arc<dyn Host>,
    function: Function,
    context: Context,
    limits: Limits,
) -> (Box<dyn Running>, BoxFuture<'static, ()>) {
    let cancellation = context.cancellation.clone();
    let work = async move {
        match function(context).await {
            Ok(()) => Exit::Succeeded { exit_code: None },
            Err(error) if error.is::<Fenced>() => Exit::Fenced,
            Err(error) => Exit::failed(error.to_string()),
        }
    };
    start(host, work, cancellation, None, limits)
}

/// Also returns the task that runs `work`, to be spawned on `host`.
pub fn start(
    host: &Arc<dyn Host>,
    work: impl Future<Output = Exit> + Send + 'static,
    cancellation: CancellationToken,
    output: Option<SharedOutput>,
    limits: Limits,
) -> (Box<dyn Running>, BoxFuture<'static, ()>) {
    let kill_at = AtomicI64::new(limits.kill_at.0);
    let leash = Arc::new(Leash {
        host: host.clone(),
        kill_at,
        worker: AtomicWaker::new(),
        attendant: AtomicWaker::new(),
        state: Mutex::new(State::Running(cancellation.clone())),
        output,
    });
    let report = Report(leash.clone());
    let task = async move {
        let leash = &report.0;
        let is_late = leash.host.now() >= limits.start_by || cancellation.is_cancelled();
        leash.end(if is_late { Exit::NotStarted } else { leash.run(work, &cancellation).await });
    };
    (Box::new(leash), Box::pin(task))
}

impl Drop for Report {
    fn drop(&mut self) {
        if matches!(*self.0.state.lock().unwrap(), State::Running(_)) {
            self.0.end(Exit::Unanswered { reason: "the handler's runtime shut down".into() });
        }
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
        work: impl Future<Output = Exit>,
        cancellation: &CancellationToken,
    ) -> Exit {
        let mut work = std::pin::pin!(AssertUnwindSafe(work).catch_unwind());
        let result = std::future::poll_fn(|cx| {
            self.worker.register(cx.waker());
            // Checked on every poll: after a freeze, the work must not get one more step.
            if self.host.now() >= Moment(self.kill_at.load(Ordering::SeqCst)) {
                cancellation.cancel();
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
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
        if let State::Running(cancellation) = &*self.state.lock().unwrap()
            && now >= limits.stop_at
        {
            cancellation.cancel();
        }
        if now >= limits.kill_at {
            self.worker.wake();
        }
    }

    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit> {
        match &mut *self.state.lock().unwrap() {
            State::Ended(exit, _) => Poll::Ready(std::mem::replace(exit, Exit::NotStarted)),
            State::Running(_) => {
                self.attendant.register(cx.waker());
                Poll::Pending
            }
        }
    }

    fn ended_at(&self) -> Option<Moment> {
        match *self.state.lock().unwrap() {
            State::Ended(_, at) => Some(at),
            State::Running(_) => None,
        }
    }

    fn output(&self) -> Option<&SharedOutput> {
        self.output.as_ref()
    }
}
