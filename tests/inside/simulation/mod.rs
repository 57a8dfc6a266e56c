//! The real node code on paused time, with a simulated machine, network, store and guardian.
//! Everything follows from one seed.

mod bursts;
mod forgetting;
mod machine;
mod scenarios;
mod seeded;
mod store;

use super::support::checker::{Event, Recorded, Step};
use crate::Config;
use crate::lease::{Known, PATIENCE, Session};
use crate::model::{Context, Identity, key};
use crate::node::{self, Control, Parts};
use crate::plan::Draft;
use crate::store::Lane;
use crate::time::{Time, micros};
use machine::{Machine, SimulatedGuardian};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use store::{Link, Memory};
use tokio::time::Instant;

/// 2027-03-01T00:00:00Z.
const BEGINNING: Time = Time(1_803_859_200_000_000);
const SECOND: Duration = Duration::from_secs(1);

pub struct World {
    began: Instant,
    random: Mutex<fastrand::Rng>,
    store: Mutex<Memory>,
    ledger: Mutex<Vec<Event>>,
    has_panicked: AtomicBool,
}

pub struct SimulatedNode {
    machine: Arc<Machine>,
    link: Arc<Link>,
    control: Control,
}

fn simulate<T>(seed: u64, story: impl AsyncFnOnce(Arc<World>) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        let world = Arc::new(World {
            began: Instant::now(),
            random,
            store: Mutex::default(),
            ledger: Mutex::default(),
            has_panicked: AtomicBool::new(false),
        });
        let told = story(world.clone()).await;
        assert!(!world.has_panicked.load(Ordering::Relaxed), "a task panicked under seed {seed}");
        told
    })
}

async fn sleep(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

impl World {
    /// The true time, which the store's clock may not show.
    fn now(&self) -> Time {
        BEGINNING + self.began.elapsed()
    }

    fn between(&self, least: f64, most: f64) -> f64 {
        least + self.random.lock().unwrap().f64() * (most - least)
    }

    fn chance(&self, probability: f64) -> bool {
        self.between(0.0, 1.0) < probability
    }

    fn note(&self, step: Step, context: &Context) {
        self.ledger.lock().unwrap().push(Event {
            step,
            at: self.now().0,
            job: context.job().into(),
            tick: context.tick().as_microsecond(),
            attempt: context.attempt(),
            token: context.fencing_token(),
            node: context.node().into(),
            key: context.idempotency_key(),
        });
    }

    /// Jobs with `handler = "work"` take up to three seconds, and ignore their cancellation token.
    fn workload(self: &Arc<Self>, job_list: &str) -> node::Workload {
        let world = self.clone();
        let config = Config::from_toml(job_list).unwrap().handler("work", move |context| {
            let world = world.clone();
            async move {
                world.note(Step::Start, &context);
                for _ in 0..if world.chance(0.15) { world.between(1.0, 15.0) as u32 } else { 0 } {
                    sleep(0.2).await;
                    world.note(Step::Beat, &context);
                }
                world.note(Step::Succeed, &context);
                Ok(())
            }
        });
        config.setup().unwrap().workload
    }

    fn start_with(self: &Arc<Self>, name: &str, workload: node::Workload) -> SimulatedNode {
        let (machine, link) = (Machine::new(self), Link::new(self));
        let parts = Parts {
            session: Session::new(link.clone(), machine.clone()),
            handler_host: machine.clone(),
            launcher: Arc::new(SimulatedGuardian(machine.clone())),
            identity: Arc::new(Identity {
                namespace: "sim".into(),
                node: name.into(),
                host: name.into(),
            }),
            boot: 1,
        };
        let (control, scheduler) = node::new(parts, workload);
        let process = machine.clone();
        crate::host::Host::spawn(
            &*machine,
            Box::pin(async move {
                scheduler.await.unwrap();
                process.crash();
            }),
        );
        SimulatedNode { machine, link, control }
    }

    fn start(self: &Arc<Self>, name: &str, job_list: &str) -> SimulatedNode {
        self.start_with(name, self.workload(job_list))
    }

    /// What an operator does to a job's record.
    async fn operate(self: &Arc<Self>, job: &str, edit: impl Fn(&mut Draft, Time)) {
        let session = Session::new(Link::new(self), Machine::new(self));
        let (mut records, deadline) =
            ([Known::absent(key::job(job, None))], session.host.now() + PATIENCE);
        let edited = session.update(Lane::Other, &mut records, deadline, |drafts, sense| {
            edit(&mut drafts[0], sense.now);
            drafts[0].announce = true;
        });
        edited.await.unwrap();
    }

    fn events(&self, job: &str, step: Step) -> Vec<Event> {
        self.ledger
            .lock()
            .unwrap()
            .iter()
            .filter(|event| event.job == job && event.step == step)
            .cloned()
            .collect()
    }

    /// The ticks that started, in seconds from the beginning.
    fn started(&self, job: &str) -> Vec<i64> {
        self.events(job, Step::Start)
            .iter()
            .map(|event| (event.tick - BEGINNING.0) / micros(SECOND))
            .collect()
    }

    /// Every entry that the store has ever held, whether or not it has since forgotten it.
    fn history(&self) -> Vec<Recorded> {
        let store = self.store.lock().unwrap();
        let recorded = |(job, entry): &(String, crate::model::Entry)| Recorded {
            job: job.clone(),
            first: entry.tick.0,
            last: entry.last_tick().0,
            outcome: entry.outcome.to_string(),
            token: entry.attempt.as_ref().map(|attempt| attempt.token),
        };
        store.entries.values().map(recorded).collect()
    }

    /// A job's history as text: `succeeded 2`, or `missed 3-9`, in seconds from the beginning.
    fn outcomes(&self, job: &str) -> Vec<String> {
        let second = |tick: i64| (tick - BEGINNING.0) / micros(SECOND);
        let entries = self.history().into_iter().filter(|entry| entry.job == job);
        let describe = |entry: Recorded| match entry.first == entry.last {
            true => format!("{} {}", entry.outcome, second(entry.first)),
            false => format!("{} {}-{}", entry.outcome, second(entry.first), second(entry.last)),
        };
        entries.map(describe).collect()
    }

    async fn at(&self, seconds: f64) {
        tokio::time::sleep_until(self.began + Duration::from_secs_f64(seconds)).await;
    }
}
