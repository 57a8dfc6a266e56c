//! Random faults, judged by the checker. `SEEDS=FIRST..END` picks the seeds, and one seed alone
//! prints its faults and history. `TRACE=JOB` adds each write of that job's record.

use super::super::support::checker::{Event, Rules, Violation, judge};
use super::store::{Snapshot, Weather};
use super::{BEGINNING, SECOND, SimulatedNode, World, simulate, sleep};
use crate::model::key;
use crate::node::Workload;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const JOBS: &str = r#"
max_concurrent = 4
defaults = { lease = "2s", kill_after = "1s" }
job = [
    { name = "rust", schedule = "@every 1s", handler = "work" },
    { name = "slow", schedule = "@every 3s", command = "0 5 0" },
    { name = "settle", schedule = "@every 4s", command = "0 1.5 0", idempotent = true, catch_up = "all" },
    { name = "reconcile", after = "settle", command = "0 0.3 0" },
    { name = "flaky", schedule = "@every 4s", command = "0 0.3 0.5", retries = 2, backoff = "300ms" },
    { name = "debit", schedule = "@every 5s", command = "0 1 0", locks = "ledger", catch_up = "all" },
    { name = "credit", schedule = "@every 5s", command = "0 2.5 0", locks = "ledger", overlap = "replace" },
]"#;
const FAULTS_BEGIN: f64 = 4.0;
const FAULTS_END: f64 = 24.0;

fn rules() -> Vec<Rules> {
    let locked = |job| Rules { lock: Some("ledger".into()), ..Rules::every(job, 5) };
    vec![
        Rules::every("rust", 1),
        Rules::every("slow", 3),
        Rules { idempotent: true, ..Rules::every("settle", 4) },
        Rules::every("reconcile", 4),
        Rules { retries: 2, ..Rules::every("flaky", 4) },
        locked("debit"),
        locked("credit"),
    ]
}

struct Run {
    world: Arc<World>,
    workload: Workload,
    nodes: Vec<SimulatedNode>,
    /// When each node was last started or disturbed, and when that ends.
    troubled_until: [f64; 3],
    last_start: f64,
    snapshots: Vec<Snapshot>,
    /// The store's data and its clock fail apart, and at least this far apart.
    store_calm_until: f64,
    /// The node that is to see a loss of data through, and until when it is left alone.
    spared: (usize, f64),
    story: Vec<String>,
}

impl Run {
    fn elapsed(&self) -> f64 {
        self.world.began.elapsed().as_secs_f64()
    }

    fn later(&self, seconds: f64, action: impl FnOnce() + Send + 'static) {
        tokio::spawn(async move {
            sleep(seconds).await;
            action();
        });
    }

    fn replace_the_dead(&mut self, chance: f64) {
        for index in 0..self.nodes.len() {
            if self.nodes[index].machine.is_dead() && self.world.chance(chance) {
                self.nodes[index] =
                    self.world.start_with(&format!("n{index}"), self.workload.clone());
                (self.troubled_until[index], self.last_start) =
                    (self.elapsed() + 2.0, self.elapsed());
                self.story.push(format!("{:.3} start n{index}", self.elapsed()));
            }
        }
    }

    fn node_fault(&mut self) -> String {
        let (world, index) = (&self.world, self.world.between(0.0, 3.0) as usize);
        let index = if index == self.spared.0 && self.elapsed() < self.spared.1 {
            (index + 1) % 3
        } else {
            index
        };
        let (node, lasts) = (&self.nodes[index], world.between(0.05, 5.0));
        let (machine, link) = (node.machine.clone(), node.link.clone());
        let weather = |weather| {
            link.set(weather);
            let link = link.clone();
            self.later(lasts, move || link.set(Weather::default()));
        };
        let fault = [
            "crash",
            "drain",
            "abort",
            "freeze",
            "cut",
            "lossy",
            "deaf",
            "slow requests",
            "slow replies",
        ][world.between(0.0, 9.0) as usize];
        match fault {
            "crash" => machine.crash(),
            "drain" => node.control.drain(),
            "abort" => node.control.abort(),
            "freeze" => {
                machine.freeze();
                self.later(lasts, move || machine.thaw());
            }
            "cut" => weather(Weather::CUT),
            "lossy" => weather(Weather {
                request_loss: 0.3,
                reply_loss: 0.3,
                request_delay: 0.1,
                reply_delay: 0.1,
            }),
            "deaf" => weather(Weather { reply_loss: 1.0, ..Weather::default() }),
            "slow requests" => {
                weather(Weather { request_delay: world.between(0.0, 3.0), ..Weather::default() })
            }
            _ => {
                // Replies that are slow and then stop coming are what a holder's trust must survive.
                weather(Weather { reply_delay: world.between(0.0, 1.5), ..Weather::default() });
                let link = link.clone();
                world.chance(0.5).then(|| self.later(lasts / 3.0, move || link.set(Weather::CUT)));
            }
        }
        self.troubled_until[index] = self.troubled_until[index].max(
            self.elapsed() + if ["drain", "abort"].contains(&fault) { 99.0 } else { lasts + 2.0 },
        );
        format!("{fault} n{index} for {lasts:.3}")
    }

    fn store_fault(&mut self) -> String {
        let (world, now) = (self.world.clone(), self.elapsed());
        self.store_calm_until = now + 8.0;
        if world.chance(0.3) {
            let step =
                if world.chance(0.6) { world.between(0.5, 8.0) } else { world.between(-4.0, -0.5) };
            world.store.lock().unwrap().clock_error += (step * 1e6) as i64;
            return format!("step the store's clock by {step:.3}");
        }
        // A wipe that no node sees through is a new installation: nothing says that ticks were due.
        let witness = (0..3).find(|&index| {
            let node = &self.nodes[index];
            self.troubled_until[index] < now && !node.machine.is_dead() && node.control.can_claim()
        });
        // Nor can anybody know what a node did that no survivor has seen.
        let has_newcomer = now < self.last_start + 7.0;
        let may_be_unseen = has_newcomer && witness.is_none();
        // The witness may be that very node, and then it must live to report.
        if let Some(witness) = witness.filter(|_| has_newcomer) {
            self.spared = (witness, now + 6.0);
        }
        let age = if may_be_unseen { 0 } else { world.between(0.0, 6.0) as usize };
        let (what, snapshot) = match witness.filter(|_| world.chance(0.3)) {
            Some(witness) => {
                self.spared = (witness, now + 6.0);
                (format!("wipe, seen by n{witness}"), Snapshot::default())
            }
            None if age == 0 || self.snapshots.is_empty() => {
                ("restart".into(), world.store.lock().unwrap().data.clone())
            }
            None => (
                format!("roll back {age} snapshots"),
                self.snapshots[self.snapshots.len().saturating_sub(age)].clone(),
            ),
        };
        // A snapshot from before this one is of a history that has ended.
        self.snapshots.clear();
        let down_for = world.between(0.0, 3.0);
        let mut store = world.store.lock().unwrap();
        store.restore(snapshot);
        store.is_down = true;
        let world = world.clone();
        self.later(down_for, move || world.store.lock().unwrap().is_down = false);
        format!("{what}, down for {down_for:.3}")
    }
}

struct Report {
    violations: Vec<Violation>,
    ledger: Vec<Event>,
    story: Vec<String>,
}

fn run_seed(seed: u64) -> Report {
    simulate(seed, async |world| {
        let is_volatile = world.chance(0.7);
        world.store.lock().unwrap().is_volatile = is_volatile;
        let workload = world.workload(JOBS);
        let nodes =
            (0..3).map(|index| world.start_with(&format!("n{index}"), workload.clone())).collect();
        let (troubled_until, story) = ([0.0; 3], Vec::new());
        let mut run = Run {
            world: world.clone(),
            workload,
            nodes,
            troubled_until,
            last_start: f64::MIN,
            snapshots: Vec::new(),
            store_calm_until: 0.0,
            spared: (0, 0.0),
            story,
        };
        world.at(FAULTS_BEGIN).await;
        while run.elapsed() < FAULTS_END {
            let store = world.store.lock().unwrap().data.clone();
            let is_whole = rules().iter().all(|rules| store.has(&key::job(&rules.job, None)));
            run.snapshots.extend(is_whole.then_some(store));
            sleep(world.between(0.0, 1.5)).await;
            run.replace_the_dead(0.5);
            let hits_store =
                is_volatile && run.elapsed() > run.store_calm_until && world.chance(0.15);
            let fault = if hits_store { run.store_fault() } else { run.node_fault() };
            run.story.push(format!("{:.3} {fault}", run.elapsed()));
        }
        let due = (BEGINNING + SECOND).0..world.now().0 + world.store.lock().unwrap().clock_error;
        let judged =
            || judge(&rules(), &world.ledger.lock().unwrap(), &world.history(), due.clone(), false);
        let mut violations = Vec::new();
        // Most runs have settled at the first look.
        for _ in 0..8 {
            for _ in 0..8 {
                run.replace_the_dead(1.0);
                sleep(1.0).await;
            }
            violations = judged();
            if violations.is_empty() {
                break;
            }
        }
        run.story.extend(
            rules()
                .iter()
                .map(|rules| format!("{}: {}", rules.job, world.outcomes(&rules.job).join(", "))),
        );
        Report { violations, ledger: world.ledger.lock().unwrap().clone(), story: run.story }
    })
}

#[test]
fn no_seed_breaks_a_promise() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..300".into());
    let (first, end) = seeds
        .split_once("..")
        .map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap()))
        .expect("SEEDS=FIRST..END");
    let (next, attempts) = (AtomicU64::new(first), AtomicU64::new(0));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&seed| seed < end);
        let failures = seeds.filter_map(|seed| {
            let report = run_seed(seed);
            attempts.fetch_add(
                report.ledger.iter().filter(|event| event.step == super::Step::Start).count()
                    as u64,
                Ordering::Relaxed,
            );
            (end == first + 1).then(|| println!("{}", report.story.join("\n")));
            report
                .violations
                .first()
                .map(|violation| format!("SEEDS={seed}..{}: {violation:?}", seed + 1))
        });
        failures.take(5).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().unwrap().get();
    let failures: Vec<String> = std::thread::scope(|scope| {
        (0..threads)
            .map(|_| scope.spawn(work))
            .collect::<Vec<_>>()
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    println!("{} seeds, {attempts:?} attempts, no violation", end - first);
    assert!(attempts.into_inner() > (end - first) * 10);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        let (first, second) = (run_seed(seed), run_seed(seed));
        assert_eq!((first.story, first.ledger), (second.story, second.ledger));
    }
}
