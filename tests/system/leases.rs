//! Claim, hold and finish on Redis, through a proxy that fails at the worst moments.

use crate::rig::{Node, Rig, example, job, manual};
use crate::support::checker::{Rules, Step};
use crate::support::mocks::metric;
use crate::support::proxy::{Fault, Proxy, contains, is_claim};
use crate::support::redis::Redis;
use crate::support::{now_micros, pause, until};
use rustix::process::Signal;
use std::time::Duration;

fn node_behind(rig: &Rig, name: &str, proxy: &Proxy) -> Node {
    rig.node_with(name, &["--store", &proxy.redis_url(), "--listen", "127.0.0.1:0"]).ready()
}

#[cfg(target_os = "linux")]
#[test]
fn three_nodes_with_wrong_clocks_run_each_tick_once_and_never_early() {
    let folders = std::fs::read_dir("/usr/lib").unwrap().flatten();
    let faketime = folders
        .map(|folder| folder.path().join("faketime/libfaketimeMT.so.1"))
        .find(|library| library.exists());
    let redis = Redis::start();
    let jobs = (0..6).map(|number| {
        job(
            &format!("j{number}"),
            ["* * * * * *", "@every 1s"][number % 2],
            "./work.sh 0",
            "catch_up = 'all'",
        )
    });
    let rig = Rig::new(&redis.url(), &jobs.collect::<String>());
    let start = |offset: &str| {
        rig.write(offset, offset);
        let mut command = rig.command(&["run", &format!("--node={offset}")]);
        command
            .env("LD_PRELOAD", faketime.as_ref().expect("libfaketime"))
            .env("FAKETIME_TIMESTAMP_FILE", rig.path(offset));
        let node = rig
            .spawn(offset, command.env("FAKETIME_NO_CACHE", "1").env("DONT_FAKE_MONOTONIC", "1"))
            .ready();
        rig.await_more("j0", 2);
        node
    };
    // Each has the jobs to itself for a while, so each clock has its chance to do harm.
    let mut nodes = vec![start("+180")];
    let logged_at = nodes[0].log().split(' ').next().map(crate::support::checker::micros).unwrap();
    assert!(logged_at > now_micros() + 100_000_000, "the clock is not faked");
    nodes.extend([start("-3"), start("+0")]);
    for jump in ["+3600", "-2"] {
        rig.write("+0", jump);
        rig.await_more("j0", 2);
    }
    nodes.iter_mut().for_each(Node::stop);
    for name in (0..6).map(|number| format!("j{number}")) {
        rig.assert_promises(Rules::every(&name, 1), false);
        rig.assert_every_second_ran_once(&name);
        assert!(rig.events(&name, Step::Start).iter().all(|start| start.at >= start.tick));
    }
}

#[test]
fn a_job_of_five_leases_is_never_interrupted_or_overlapped_while_other_nodes_restart() {
    let redis = Redis::start();
    let rig = Rig::new(&redis.url(), &job("long", "@every 1s", "./work.sh 200", ""));
    let mut nodes = rig.three_nodes();
    let holder = rig.await_events("long", Step::Start, 1).remove(0).node;
    while rig.events("long", Step::Succeed).is_empty() {
        for node in nodes.iter_mut().filter(|node| node.name != holder) {
            node.kill();
            *node = rig.node_with(&node.name, &[]);
        }
        pause(2_500);
    }
    rig.await_events("long", Step::Start, 2);
    let outcomes = rig.await_outcomes("long", 2);
    // Ticks from while the new store was waited out come first.
    let outcomes: Vec<_> = outcomes.iter().skip_while(|outcome| *outcome == "missed").collect();
    assert_eq!(outcomes[..2], ["succeeded", "skipped"]);
    rig.assert_promises(Rules::every("long", 1), false);
}

/// Spoils one claim. Its tick must still run, once and as attempt 1, under a later claim.
fn spoil_a_claim(fault: Fault, settings: &str, counted_in: &str) {
    let redis = Redis::start();
    let (proxy, rig) = (
        Proxy::to(redis.port),
        Rig::new(
            &redis.url(),
            &job("a", "@every 1s", "./work.sh 0", &format!("catch_up = 'all'\n{settings}")),
        ),
    );
    let mut node = node_behind(&rig, "0", &proxy);
    rig.await_more("a", 1);
    let spoilt_at = std::sync::Arc::new(std::sync::atomic::AtomicI64::new(0));
    let note = spoilt_at.clone();
    proxy.trap(
        move |request| {
            is_claim(request) && note.swap(now_micros(), std::sync::atomic::Ordering::SeqCst) == 0
        },
        fault,
    );
    until("a claim", || proxy.has_sprung());
    until("it to be counted", || metric(&node.address(), counted_in) > 0.0);
    rig.await_more("a", 6);
    node.stop();
    rig.assert_every_second_ran_once("a");
    let spoilt_at = spoilt_at.load(std::sync::atomic::Ordering::SeqCst);
    let next_start =
        rig.events("a", Step::Start).into_iter().find(|start| start.at > spoilt_at).unwrap();
    assert!(next_start.token > spoilt_at + 1_000_000, "the spoilt claim started {next_start:?}");
    assert!(
        rig.history("a").iter().all(|row| row["outcome"] == "succeeded" && row["attempt"] == 1)
    );
}

#[test]
fn a_claim_whose_reply_is_lost_starts_nothing_and_its_tick_still_runs_once() {
    spoil_a_claim(Fault::DropReply, "", r#"solocron_claims_total{result="unknown"}"#);
}

#[test]
fn a_claim_that_arrives_after_its_give_back_is_refused() {
    spoil_a_claim(
        Fault::DelayRequest(Duration::from_secs(3)),
        "",
        r#"solocron_claims_total{result="unknown"}"#,
    );
}

#[test]
fn a_grant_with_too_little_lease_left_starts_nothing_and_its_tick_is_not_lost() {
    spoil_a_claim(
        Fault::DelayReply(Duration::from_millis(1_500)),
        "lease = '5s'\nmin_remaining = '4s'",
        "solocron_grants_too_late_total",
    );
}

#[test]
fn one_lost_renewal_costs_nothing() {
    for fault in [Fault::DropRequest, Fault::DropReply] {
        let redis = Redis::start();
        let (proxy, rig) = (
            Proxy::to(redis.port),
            Rig::new(&redis.url(), &manual("a", "./work.sh 80", "lease = '3s'")),
        );
        let node = node_behind(&rig, "holder", &proxy);
        rig.ok("trigger a");
        rig.await_events("a", Step::Start, 1);
        proxy.trap(|request| contains(request, b"j\ta") && contains(request, b"holder"), fault);
        assert_eq!(rig.await_outcomes("a", 1), ["succeeded"]);
        assert!(metric(&node.address(), r#"solocron_renewals_total{result="unknown"}"#) >= 1.0);
    }
}

#[test]
fn a_holder_that_is_cut_off_is_dead_before_its_successor_starts() {
    for manner in ["", "stubborn"] {
        let redis = Redis::start();
        let command = format!("./work.sh $((SOLOCRON_ATTEMPT == 1 ? 1200 : 60)) {manner} & wait");
        let (proxy, rig) = (
            Proxy::to(redis.port),
            Rig::new(&redis.url(), &manual("a", &command, "idempotent = true")),
        );
        let (holder, _) = (node_behind(&rig, "holder", &proxy), rig.ok("trigger a"));
        rig.await_events("a", Step::Start, 1);
        let _successor = rig.node("successor");
        proxy.cut(true);
        let starts = rig.await_events("a", Step::Start, 2);
        assert_eq!(
            (&*starts[1].node, starts[1].attempt, &starts[1].key),
            ("successor", 2, &starts[0].key)
        );
        // The stale owner comes back while its successor runs, and must leave that lease alone.
        proxy.cut(false);
        holder.await_log("corrected");
        assert_eq!(rig.await_outcomes("a", 2), ["interrupted", "succeeded"]);
        assert_eq!(metric(&holder.address(), "solocron_leases_lost_total"), 1.0);
        rig.assert_promises(Rules { idempotent: true, ..Rules::every("a", 1) }, false);
    }
}

#[test]
fn a_node_waits_for_a_store_that_is_down_and_says_so() {
    let mut redis = Redis::start();
    redis.process.kill();
    let rig = Rig::new(&redis.url(), &job("a", "@every 1s", "./work.sh 0", ""));
    let node = rig.node_with("0", &[]);
    node.await_log("waiting for the store: cannot connect");
    redis.restart();
    node.await_log("the store is empty: it is new, or has lost its data; claims wait 2s");
    rig.await_more("a", 1);
}

#[test]
fn sigterm_lets_a_long_attempt_finish_and_claims_no_more() {
    let redis = Redis::start();
    let rig = Rig::new(
        &redis.url(),
        &(manual("long", "./work.sh 80", "") + &job("quick", "@every 1s", "./work.sh 0", "")),
    );
    let mut node = rig.node("0");
    rig.ok("trigger long");
    rig.await_events("long", Step::Start, 1);
    node.signal(Signal::TERM);
    node.await_log("no more claims");
    let stopped_at = now_micros();
    assert_eq!(node.exit_code(), Some(0));
    assert_eq!(rig.await_outcomes("long", 1), ["succeeded"]);
    assert!(rig.events("quick", Step::Start).iter().all(|start| start.tick < stopped_at));
    assert!(rig.json("status").as_array().unwrap().iter().all(|job| job["running"].is_null()));
}

#[test]
fn a_second_signal_or_the_shutdown_timeout_cancels() {
    for top in ["", "shutdown_timeout = '200ms'\n"] {
        let rig = Rig::embedded(&(top.to_owned() + &manual("a", "./work.sh 2400", "")));
        let (mut node, _) = (rig.node("0"), rig.ok("trigger a"));
        rig.await_events("a", Step::Start, 1);
        node.signal(Signal::TERM);
        node.await_log("no more claims");
        top.is_empty().then(|| node.signal(Signal::INT));
        assert_eq!(node.exit_code(), Some(0));
        assert_eq!(rig.history("a")[0]["reason"], "the node stopped");
    }
}

#[test]
fn a_rolling_restart_loses_and_doubles_nothing() {
    let redis = Redis::start();
    let rig = Rig::new(
        &redis.url(),
        &(0..5)
            .map(|number| {
                job(&format!("j{number}"), "@every 1s", "./work.sh 2", "overlap = 'queue'")
            })
            .collect::<String>(),
    );
    let mut nodes = rig.three_nodes();
    for node in &mut nodes {
        rig.await_more("j0", 1);
        node.stop();
        *node = rig.node(&format!("new-{}", node.name));
    }
    rig.await_more("j0", 2);
    (0..5).for_each(|number| rig.assert_every_second_ran_once(&format!("j{number}")));
}

#[test]
fn several_processes_share_the_embedded_store() {
    let rig = Rig::embedded(&job("a", "@every 1s", "./work.sh 0", "catch_up = 'all'"));
    let mut nodes = rig.three_nodes();
    while let Some(mut node) = nodes.pop() {
        rig.await_more("a", 2);
        node.stop();
    }
    rig.assert_promises(Rules::every("a", 1), false);
    rig.assert_every_second_ran_once("a");
}

#[test]
fn only_a_node_with_the_handler_and_the_labels_claims() {
    let jobs = "[[job]]\nname = 'rust'\nschedule = '@every 1s'\nhandler = 'work'\n[[job]]\nname = 'panics'\nschedule = '@every 1s'\nhandler = 'panic'\n";
    let rig = Rig::embedded(
        &(jobs.to_owned()
            + &job("gpu", "@every 1s", "./work.sh 0", "requires = { accelerator = 'gpu' }")),
    );
    let _plain = rig.node("plain");
    assert!(rig.json("status").as_array().unwrap().iter().all(|job| job["state"] == "no_node"));
    assert!(rig.ok("trigger gpu").err.contains("no live node can run this job"));
    let _labelled = rig.node_with("labelled", &["--label", "accelerator=gpu"]);
    let mut embedding = std::process::Command::new(example("chaos_node"));
    let _embedding =
        rig.spawn("embedding", embedding.arg("embedding").current_dir(rig.folder.path()));
    assert_eq!(
        rig.await_outcomes("panics", 3).iter().filter(|outcome| *outcome == "succeeded").count(),
        0
    );
    assert!(rig.history("panics").iter().any(|row| row["reason"] == "panicked: on purpose"));
    assert!(
        rig.await_events("rust", Step::Succeed, 3).iter().all(|event| event.node == "embedding")
    );
    assert!(rig.await_events("gpu", Step::Succeed, 3).iter().all(|event| event.node == "labelled"));
}

#[test]
fn two_thousand_commands_due_together_are_all_run_and_no_lease_is_lost() {
    let redis = Redis::start();
    let jobs = (0..2_000).map(|number| {
        manual(&format!("j{number}"), "echo $SOLOCRON_JOB >> ran", "lease = '10s'\nquiet = true")
    });
    let due = jiff::Timestamp::from_microsecond(now_micros() + 8_000_000)
        .unwrap()
        .strftime("%S %M %H %d %m * %Y")
        .to_string();
    let rig = Rig::new(
        &redis.url(),
        &format!(
            "listen = '127.0.0.1:0'\n{}",
            jobs.collect::<String>().replace("0 0 0 1 1 * 2200", &due)
        ),
    );
    let nodes = rig.three_nodes();
    let total = |series| nodes.iter().map(|node| metric(&node.address(), series)).sum::<f64>();
    until("all to succeed", || {
        pause(1_000);
        total(r#"solocron_outcomes_total{outcome="succeeded"}"#) >= 2_000.0
    });
    let ran = rig.read("ran");
    assert_eq!(
        (ran.lines().count(), ran.lines().collect::<std::collections::HashSet<_>>().len()),
        (2_000, 2_000)
    );
    assert_eq!(total("solocron_leases_lost_total"), 0.0);
}

#[test]
fn the_reply_to_one_claim_never_passes_for_that_to_another() {
    let (redis, postgres) = (Redis::start(), crate::support::postgres::Postgres::start());
    let proxies = [Proxy::to(redis.port), Proxy::to(postgres.port)];
    let urls =
        [proxies[0].redis_url(), crate::support::postgres::Postgres::url_at(proxies[1].port)];
    for (proxy, url) in proxies.iter().zip(urls) {
        // Claims follow each other closely, on one connection.
        let names = ["a", "b", "c", "d", "e", "f"];
        let jobs = names.map(|name| {
            job(name, "@every 1s", "./work.sh 0", "catch_up = 'all'\njitter = '900ms'")
        });
        let rig = Rig::new(&url, &jobs.concat());
        let node = rig.node("0");
        proxy.trap(is_claim, Fault::DropReply);
        node.await_log("not the one to this request");
        rig.await_more("a", 4);
        names.iter().for_each(|name| rig.assert_every_second_ran_once(name));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_killed_handler_has_been_dropped_before_its_retry_starts() {
    struct Rollback(tokio::sync::mpsc::UnboundedSender<&'static str>);
    impl Drop for Rollback {
        fn drop(&mut self) {
            tokio::task::block_in_place(|| pause(500));
            let _ = self.0.send("dropped");
        }
    }
    let (steps, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let job = solocron::Job::new("stuck", "@every 1s")
        .timeout(Duration::from_millis(200))
        .kill_after(Duration::ZERO)
        .retries(1)
        .backoff(Duration::ZERO)
        .run(move |_| {
            let _ = steps.send("started");
            let rollback = Rollback(steps.clone());
            async move {
                let _rollback = rollback;
                std::future::pending().await
            }
        });
    let folder = crate::support::folder();
    let config = solocron::Config::new(&format!("sqlite:{}/jobs.db", folder.path().display()));
    let node = solocron::Node::start(config.job(job)).unwrap();
    for expected in ["started", "dropped", "started"] {
        assert_eq!(
            tokio::time::timeout(Duration::from_secs(30), seen.recv()).await,
            Ok(Some(expected))
        );
    }
    node.shutdown().await.unwrap();
}
