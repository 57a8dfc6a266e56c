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
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

struct Leash {
    host: Arc<dyn Host>,
    kill_at: AtomicI64,
    ended_at: OnceLock<Moment>,
    waker: AtomicWaker,
    cancellation: CancellationToken,
}

struct RunningFuture {
    leash: Arc<Leash>,
    exit: oneshot::Receiver<Exit>,
    output: Option<SharedOutput>,
}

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
        ended_at: OnceLock::new(),
        waker: AtomicWaker::new(),
        cancellation,
    });
    let (report, exit) = oneshot::channel();
    let running = Box::new(RunningFuture { leash: leash.clone(), exit, output });
    let task = async move {
        let is_late = leash.host.now() >= limits.start_by || leash.cancellation.is_cancelled();
        let exit = if is_late { Exit::NotStarted } else { leash.run(work).await };
        leash.ended_at.get_or_init(|| leash.host.now());
        let _ = report.send(exit);
    };
    (running, Box::pin(task))
}

impl Leash {
    async fn run(&self, work: impl Future<Output = Exit>) -> Exit {
        let mut work = std::pin::pin!(AssertUnwindSafe(work).catch_unwind());
        let result = std::future::poll_fn(|cx| {
            self.waker.register(cx.waker());
            // Checked on every poll: after a freeze, the work must not get one more step.
            if self.host.now() >= Moment(self.kill_at.load(Ordering::SeqCst)) {
                self.cancellation.cancel();
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        });
        match result.await {
            Some(Ok(Exit::Fenced)) => Exit::Fenced,
            Some(Ok(exit)) if !self.cancellation.is_cancelled() => exit,
            Some(Err(panic)) if !self.cancellation.is_cancelled() => {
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

impl Running for RunningFuture {
    fn limit(&mut self, limits: Limits) {
        let (leash, now) = (&self.leash, self.leash.host.now());
        leash.kill_at.store(limits.kill_at.0, Ordering::SeqCst);
        if now >= limits.stop_at {
            leash.cancellation.cancel();
        }
        if now >= limits.kill_at {
            leash.waker.wake();
        }
    }

    fn poll_exit(&mut self, cx: &mut task::Context) -> Poll<Exit> {
        let dropped = |_| Exit::Unanswered { reason: "the handler's runtime shut down".into() };
        self.exit.poll_unpin(cx).map(|exit| exit.unwrap_or_else(dropped))
    }

    fn ended_at(&self) -> Option<Moment> {
        self.leash.ended_at.get().copied()
    }

    fn output(&self) -> Option<&SharedOutput> {
        self.output.as_ref()
    }
}
