//! Real processes on real servers, through random faults, judged by the checker.
//!
//! Each test is one kind of store. `FAULTS` and `ATTEMPTS` set the least of each that it goes
//! through, and `SEED` the order of the faults.

#[path = "support/rig.rs"]
mod rig;
mod support;

use rig::{Node, Rig, example};
use rustix::process::Signal;
use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::Duration;
use support::checker::{self, Event, Recorded, Rules, Step};
use support::postgres::Postgres;
use support::proxy::{Fault, Proxy, contains, is_claim};
use support::redis::{Cluster, Redis, Sentinels};
use support::{eventually, now_micros, pause, until};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

enum Store {
    Redis(Redis),
    Sentinel(Sentinels),
    Cluster(Cluster),
    Postgres(Postgres),
}

impl Store {
    /// A node's URL, and the proxy on its way if the store has one address.
    fn route(&self) -> (String, Option<Proxy>) {
        let behind = |port, url: fn(u16) -> String| {
            let proxy = Proxy::to(port);
            (url(proxy.port), Some(proxy))
        };
        match self {
            Store::Redis(redis) => behind(redis.port, |port| format!("redis://127.0.0.1:{port}")),
            Store::Postgres(postgres) => behind(postgres.port, Postgres::url_at),
            Store::Sentinel(group) => (group.url(), None),
            Store::Cluster(cluster) => (cluster.url(), None),
        }
    }

    fn fail(&mut self, random: &mut fastrand::Rng, flushed: &mut Vec<Vec<u8>>) -> &'static str {
        match self {
            Store::Redis(redis) if random.bool() => {
                redis.order("SAVE");
                flushed.push(std::fs::read(redis.folder.path().join("dump.rdb")).unwrap());
                redis.order("FLUSHALL");
                "flush"
            }
            Store::Redis(redis) => {
                redis.order("SAVE");
                pause(1_500);
                redis.restart();
                "restart from an old snapshot"
            }
            Store::Sentinel(group) => {
                group.await_health();
                let old = group.primary();
                if random.bool() {
                    group.force_failover();
                    return "forced Sentinel failover";
                }
                group.servers[old].process.signal(Signal::STOP);
                until("a failover", || group.primary() != old);
                group.servers[old].process.signal(Signal::CONT);
                "Sentinel failover of a frozen primary"
            }
            Store::Cluster(cluster) => {
                until("a whole cluster", || cluster.is_healthy());
                let (primary, replica) = cluster.shard();
                let is_crash = random.bool();
                is_crash.then(|| cluster.servers[primary].process.kill());
                until("a failover", || {
                    let _ = (!is_crash).then(|| {
                        cluster.servers[replica].try_call::<()>("CLUSTER FAILOVER TAKEOVER")
                    });
                    cluster.servers[replica].info_has("role:master")
                });
                is_crash.then(|| cluster.servers[primary].restart());
                if is_crash { "Cluster failover of a killed primary" } else { "Cluster takeover" }
            }
            Store::Postgres(postgres) => {
                postgres.crash_and_restart();
                "kill -9 of PostgreSQL"
            }
        }
    }
}

/// The job list, and what each job's settings allow.
fn jobs(rust_jobs: u64) -> (String, Vec<Rules>) {
    let (mut list, mut all) = (String::new(), Vec::new());
    let mut add = |rules: Rules, action: &str| {
        let lock = rules.lock.as_ref().map(|lock| format!("locks = '{lock}'")).unwrap_or_default();
        let Rules { job, period, idempotent, retries, .. } = &rules;
        list += &format!(
            "[[job]]\nname = '{job}'\nschedule = '@every {period}s'\nidempotent = {idempotent}\nretries = {retries}\nquiet = true\n{lock}\n{action}\n"
        );
        all.push(rules);
    };
    for number in 0..rust_jobs {
        let catch_up = if number % 4 == 3 { "latest" } else { "all" };
        add(
            Rules { idempotent: number % 2 == 0, ..Rules::every(&format!("rust{number}"), 1) },
            &format!("handler = 'work'\ncatch_up = '{catch_up}'"),
        );
    }
    for number in 0..3 {
        add(Rules::every(&format!("quick{number}"), 1), "command = './work.sh 0'");
        add(
            Rules { idempotent: true, ..Rules::every(&format!("long{number}"), 1) },
            "command = 'test -e stop && exec ./work.sh 0; setsid -w ./work.sh 120 stubborn & wait'",
        );
        add(
            Rules { lock: Some("shared".into()), ..Rules::every(&format!("locked{number}"), 2) },
            "command = './work.sh 6 stubborn'",
        );
    }
    add(
        Rules { retries: 2, ..Rules::every("failing", 3) },
        "command = './work.sh 0 fail'\nbackoff = '200ms'",
    );
    (list, all)
}

/// Takes the jobs' lock from the command line, again and again.
fn start_locker(rig: &Rig, url: &str) -> Node {
    let once = "SOLOCRON_JOB=locker SOLOCRON_NODE=cli SOLOCRON_ATTEMPT=1 SOLOCRON_TICK=2000-01-01T00:00:00Z SOLOCRON_IDEMPOTENCY_KEY=- \
                \"$0\" lock shared --store \"$1\" --namespace test --lease 2s --wait 5s -- ./work.sh 4 stubborn";
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("while test -e solocron.toml && ! test -e stop; do {once}; sleep 0.5; done"),
        rig::SOLOCRON,
        url,
    ]);
    rig.spawn("locker", command.current_dir(rig.folder.path()))
}

/// A process can be frozen between two instructions of a Rust handler, which then finishes that one
/// step when it thaws. No lease can prevent that, so the step is dated back to the freeze.
fn date_back_frozen_steps(ledger: &mut [Event], freezes: &[(String, i64, i64)]) -> usize {
    let mut moved = 0;
    for (node, frozen_at, thawed_at) in freezes {
        let is_step = |event: &&mut Event| {
            event.node == *node
                && event.job.starts_with("rust")
                && (*thawed_at..thawed_at + 1_000_000).contains(&event.at)
        };
        let Some((job, token)) = ledger
            .iter_mut()
            .find(is_step)
            .filter(|event| event.token < *frozen_at)
            .map(|event| (event.job.clone(), event.token))
        else {
            continue;
        };
        ledger
            .iter_mut()
            .filter(is_step)
            .filter(|event| event.job == job && event.token == token)
            .take(2)
            .for_each(|event| event.at = *frozen_at);
        moved += 1;
    }
    moved
}

fn history_in<'a>(dump: &[u8], jobs: impl Iterator<Item = &'a str>) -> Vec<Recorded> {
    let mut redis = Redis::start();
    std::fs::write(redis.folder.path().join("dump.rdb"), dump).unwrap();
    redis.restart();
    let rig = Rig::new(&redis.url(), "");
    jobs.filter(|job| rig.run(&format!("status {job}")).code == 0)
        .flat_map(|job| rig.recorded(job))
        .collect()
}

fn run(mut store: Store) {
    let (least_faults, least_attempts) = (setting("FAULTS", 12), setting("ATTEMPTS", 500));
    let mut random = fastrand::Rng::with_seed(setting("SEED", 1));
    let (list, mut rules) = jobs((least_attempts / least_faults / 2).clamp(20, 1_000));
    let (own_route, routes) = (store.route(), [(); 3].map(|()| store.route()));
    let rig = Rig::new(&own_route.0, &list);
    let start = |index: usize| {
        let mut command = Command::new(example("chaos_node"));
        rig.spawn(
            &index.to_string(),
            command.args([&index.to_string(), &routes[index].0]).current_dir(rig.folder.path()),
        )
    };
    let mut nodes = [0, 1, 2].map(start).map(Node::ready);
    let mut locker = start_locker(&rig, &routes[0].0);
    let (began, mut faults, mut freezes) = (now_micros(), BTreeMap::new(), Vec::new());
    let mut flushed = Vec::new();
    let ledger_size = || std::fs::metadata(rig.path("ledger")).map_or(0, |ledger| ledger.len());
    // An attempt writes under 300 bytes, on average.
    for round in
        (0..).take_while(|&round| round < least_faults || ledger_size() < least_attempts * 300)
    {
        pause(random.u64(100..700));
        let (index, lasts) = (random.usize(..3), random.u64(300..3_500));
        let fault = match (round % 12, &routes[index].1) {
            (5, _) => {
                // Some node must have read the records, or a flush is just a new installation.
                rig.await_more("quick0", 1);
                let fault = store.fail(&mut random, &mut flushed);
                pause(1_500);
                fault
            }
            (1, Some(_)) => {
                // A grant of a long job comes late, and is the last that its node hears.
                let proxies: Vec<&Proxy> =
                    routes.iter().filter_map(|route| route.1.as_ref()).collect();
                let is_long = |request: &[u8]| is_claim(request) && contains(request, b"j\tlong");
                proxies.iter().for_each(|proxy| {
                    proxy.trap(is_long, Fault::DelayReply(Duration::from_millis(1_300)))
                });
                let proxy =
                    eventually("a claim", || proxies.iter().find(|proxy| proxy.has_sprung()));
                proxy.cut(true);
                pause(3_500);
                proxy.cut(false);
                "late grant, then partition"
            }
            (8, Some(proxy)) => {
                // Replies that are slow, and then stop.
                proxy.trap(|_| true, Fault::DelayReply(Duration::from_millis(300)));
                pause(400);
                proxy.cut(true);
                pause(lasts);
                proxy.cut(false);
                "partition"
            }
            (3 | 10, Some(proxy)) => {
                let delay = Duration::from_millis(lasts);
                proxy.trap(
                    is_claim,
                    random
                        .choice([
                            Fault::DropReply,
                            Fault::DelayReply(delay),
                            Fault::DelayRequest(delay),
                        ])
                        .unwrap(),
                );
                "lost or late claim"
            }
            (0 | 7 | 8, _) => {
                nodes[index].signal(Signal::STOP);
                pause(20);
                let frozen_at = now_micros();
                pause(lasts + 1_000);
                freezes.push((index.to_string(), frozen_at, now_micros()));
                nodes[index].signal(Signal::CONT);
                "SIGSTOP"
            }
            (4 | 10, _) => {
                let signal = |guardian| {
                    _ = rustix::process::kill_process(
                        rustix::process::Pid::from_raw(guardian).unwrap(),
                        Signal::KILL,
                    )
                };
                nodes[index].children().into_iter().for_each(signal);
                // Killing both at once is beyond what is promised.
                pause(500);
                "SIGKILL of the guardian"
            }
            (9, _) => {
                for signal in [Signal::TERM, Signal::INT] {
                    nodes[index].signal(signal);
                    pause(100);
                }
                nodes[index].exit_code();
                nodes[index] = start(index);
                "deploy"
            }
            _ => {
                nodes[index].kill();
                nodes[index] = start(index);
                "SIGKILL"
            }
        };
        *faults.entry(fault).or_insert(0) += 1;
    }
    let due = began..now_micros();
    rig.write("stop", "");
    locker.exit_code();
    let mut settled = BTreeSet::new();
    until("every job to be past the faults, with nothing owed", || {
        pause(700);
        let status = serde_json::from_str::<Vec<serde_json::Value>>(&rig.run("status --json").out);
        let is_past = |job: &&serde_json::Value| {
            let last_tick = job["last_tick"].as_str().map(checker::micros);
            last_tick > Some(due.end) && job["waiting"] == 0
        };
        settled.extend(status.iter().flatten().filter(is_past).map(|job| job["name"].to_string()));
        settled.len() == rules.len()
    });
    nodes.iter_mut().for_each(Node::stop);

    let mut ledger = rig.ledger();
    let dated_back = date_back_frozen_steps(&mut ledger, &freezes);
    let mut history: Vec<Recorded> =
        rules.iter().flat_map(|rules| rig.recorded(&rules.job)).collect();
    let may_forget = !matches!(store, Store::Postgres(_));
    history.extend(may_forget.then(|| rig.logged_outcomes()).into_iter().flatten());
    rules.push(Rules {
        idempotent: true,
        lock: Some("shared".into()),
        ..Rules::every("locker", i64::from(i32::MAX))
    });
    let mut violations = checker::judge(&rules, &ledger, &history, due.clone(), may_forget);
    if !violations.is_empty() {
        // A node that is killed does not log its last outcomes, and a flush may since have taken them.
        let named = format!("{violations:?}");
        let jobs = || {
            rules
                .iter()
                .map(|rules| &*rules.job)
                .filter(|job| named.contains(&format!(" of {job} have")))
        };
        history.extend(flushed.iter().flat_map(|dump| history_in(dump, jobs())));
        violations = checker::judge(&rules, &ledger, &history, due, may_forget);
    }
    let starts = |is_counted: fn(&str) -> bool| {
        ledger.iter().filter(|event| event.step == Step::Start && is_counted(&event.job)).count()
    };
    let (attempts, commands, locks) =
        (starts(|_| true), starts(|job| !job.starts_with("rust")), starts(|job| job == "locker"));
    println!(
        "{attempts} attempts ({commands} commands, {locks} under `solocron lock`), {} faults: {faults:?}",
        faults.values().sum::<u32>()
    );
    println!(
        "{} violations; {dated_back} handler steps were under way at a freeze",
        violations.len()
    );
    assert!(violations.is_empty(), "{:#?}", &violations[..violations.len().min(5)]);
    assert!(attempts as u64 >= least_attempts && locks > 0);
}

#[test]
fn one_redis_that_forgets() {
    run(Store::Redis(Redis::start()));
}

#[test]
fn redis_behind_sentinel() {
    run(Store::Sentinel(Sentinels::start()));
}

#[test]
fn redis_cluster() {
    run(Store::Cluster(Cluster::start()));
}

#[test]
fn postgres() {
    run(Store::Postgres(Postgres::start()));
}
