//! What a node takes from the machine it runs on. A simulation supplies its own.

use crate::os;
use crate::time::Moment;
use futures_util::future::BoxFuture;
use std::cell::RefCell;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::runtime::Handle;
use uuid::Uuid;

pub trait Host: Send + Sync + 'static {
    fn now(&self) -> Moment;
    fn random(&self) -> u64;
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// A sleep that is more exact than Tokio's, if the machine has one. It may end at once.
    fn sleep_exactly(&self, _duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(std::future::ready(()))
    }
}

/// Tokio's timers are never later than this on an idle machine.
const TIMER_SLACK: Duration = Duration::from_millis(3);

impl dyn Host {
    pub async fn sleep_until(&self, moment: Moment) {
        // Tokio's clock is not this one: it may run at another rate, and it stops in suspend.
        while self.now() < moment {
            tokio::time::sleep(moment.since(self.now())).await;
        }
    }

    /// For the start of a tick, where a millisecond shows.
    pub async fn sleep_punctually_until(&self, moment: Moment) {
        self.sleep_until(moment - TIMER_SLACK).await;
        if self.now() < moment {
            self.sleep_exactly(moment.since(self.now())).await;
        }
        self.sleep_until(moment).await;
    }

    pub fn new_id(&self) -> Uuid {
        let bits = u128::from(self.random()) << 64 | u128::from(self.random());
        uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
    }
}

pub struct Machine {
    runtime: Handle,
}

/// The thread on which leases are kept. No user code runs there, so none can delay a renewal.
static KEEPER: LazyLock<Handle> = LazyLock::new(|| runtime_on_thread("solocron"));

/// Starts a runtime that lasts as long as the process.
pub fn runtime_on_thread(name: &str) -> Handle {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("a runtime starts");
    let handle = runtime.handle().clone();
    let serve = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name(name.into()).spawn(serve).expect("a thread starts");
    handle
}

impl Machine {
    pub fn keeper() -> Arc<dyn Host> {
        Arc::new(Machine::new(KEEPER.clone()))
    }

    pub fn new(runtime: Handle) -> Machine {
        Machine { runtime }
    }
}

impl Host for Machine {
    fn now(&self) -> Moment {
        os::uptime()
    }

    fn random(&self) -> u64 {
        thread_local!(static RANDOM: RefCell<fastrand::Rng> = {
            // Seeded by the kernel: pods that start together must not draw the same owner ids.
            let (high, low) = Uuid::new_v4().as_u64_pair();
            fastrand::Rng::with_seed(high ^ low).into()
        });
        RANDOM.with_borrow_mut(|random| random.u64(..))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.runtime.spawn(task);
    }

    fn sleep_exactly(&self, duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(async move { _ = os::sleep_exactly(duration).await })
    }
}
