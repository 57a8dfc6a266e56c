//! Redis as people run it, and as it fails.

use crate::rig::{Rig, job, manual};
use crate::support::checker::{Rules, Step};
use crate::support::proxy::Proxy;
use crate::support::redis::{Cluster, Redis, Sentinels};
use crate::support::{folder, free_port, pause, until, write_certificates};
use rustix::process::Signal;

/// No tick of it may be lost or repeated while the nodes live.
fn ticker() -> String {
    job("a", "@every 1s", "./work.sh 0", "catch_up = 'all'")
}

/// Runs three nodes through `fault`, and checks that the job then goes on.
fn survives(url: &str, fault: impl FnOnce(&Rig)) -> Rig {
    let rig = Rig::new(url, &ticker());
    let mut nodes = rig.three_nodes();
    rig.await_more("a", 2);
    fault(&rig);
    let now = crate::support::now_micros();
    until("the job to catch up", || {
        rig.events("a", Step::Succeed).iter().any(|event| event.tick > now + 1_000_000)
    });
    nodes.iter_mut().for_each(|node| node.stop());
    rig.assert_promises(Rules::every("a", 1), true);
    rig
}

#[test]
fn an_acl_user_needs_few_commands_and_its_password_shows_nowhere() {
    let rights = "~solocron:* -@all +eval +evalsha +info +time +hget +hmget +hset +hdel +hscan +zadd +zrem +zrangebyscore";
    let redis = Redis::with(&format!("user cron on >s3cr@t/pass {rights}"));
    let _replica = redis.replica("");
    let url = format!("redis://cron:${{STORE_PASSWORD}}@127.0.0.1:{}", redis.port);
    let rig = Rig::new(
        &url,
        &job("a", "@every 1s", "env; tr '\\0' ' ' < /proc/$PPID/environ; ./work.sh 0", ""),
    );
    let with_password = |arguments: &[&str], password: &str| {
        let mut command = rig.command(arguments);
        command
            .env("STORE_PASSWORD", password)
            .env("ANOTHER_NAME", url.replace("${STORE_PASSWORD}", password));
        command
    };
    let wrong = rig.spawn("wrong", &mut with_password(&["run"], "s3cr@t/wrong"));
    let node = rig.spawn("right", &mut with_password(&["run"], "s3cr@t/pass"));
    rig.await_more("a", 2);
    wrong.await_log("waiting for the store: cannot connect");
    let logs = node.log() + &wrong.log();
    assert!(
        logs.contains("SOLOCRON_JOB=a")
            && !["s3cr", "STORE_PASSWORD", "ANOTHER_NAME"]
                .iter()
                .any(|secret| logs.contains(secret)),
        "{logs}"
    );
    let doctor = crate::rig::Ran::from(with_password(&["doctor"], "s3cr@t/pass").output().unwrap());
    assert!(doctor.code == 0 && doctor.out.contains("WAIT is blocked"), "{doctor:?}");
}

#[test]
fn tls_takes_a_private_ca_and_a_client_certificate() {
    let (certificates, port) = (folder(), free_port());
    write_certificates(certificates.path());
    let at = certificates.path().display();
    let _redis = Redis::with(&format!(
        "tls-port {port}\ntls-cert-file {at}/cert.pem\ntls-key-file {at}/key.pem\ntls-ca-cert-file {at}/ca.pem"
    ));
    let url = format!("rediss://127.0.0.1:{port}");
    let rig =
        survives(&format!("{url}?ca={at}/ca.pem&cert={at}/cert.pem&key={at}/key.pem"), |_| {});
    assert!(rig.run(&format!("status --store {url}")).err.contains("certificate"));
    assert_eq!(rig.run(&format!("status --store {url}?ca={at}/ca.pem")).code, 1);
}

#[test]
fn a_flush_a_restart_and_an_old_snapshot_repeat_no_tick_and_lose_none() {
    // The delay makes the server answer LOADING for a while.
    let mut redis = Redis::with("key-load-delay 200000");
    // Redis 6 lacks this setting.
    let _ = redis.try_call::<()>("CONFIG SET loading-process-events-interval-bytes 1024");
    redis.order("CONFIG REWRITE");
    let rig = survives(&redis.url(), |rig| {
        redis.order("SAVE");
        rig.await_more("a", 2);
        redis.restart();
        rig.await_more("a", 4);
        redis.order("FLUSHALL");
        rig.await_more("a", 4);
        redis.order("SCRIPT FLUSH");
    });
    rig.assert_every_second_ran_once("a");
}

#[test]
fn after_a_rollback_with_no_survivor_the_gap_is_recorded_as_in_doubt() {
    let mut redis = Redis::start();
    let rig = Rig::new(&redis.url(), &ticker());
    let mut node = rig.node("old");
    rig.await_more("a", 1);
    redis.order("SAVE");
    rig.await_more("a", 3);
    node.kill();
    redis.restart();
    let _node = rig.node("new");
    rig.await_more("a", 2);
    rig.assert_promises(Rules::every("a", 1), false);
    assert!(
        rig.history("a").iter().any(|row| row["outcome"] == "missed"
            && row["reason"].as_str().unwrap().starts_with("in doubt"))
    );
}

#[test]
fn running_out_of_memory_passes_without_a_restart() {
    let redis = Redis::start();
    let rig = survives(&redis.url(), |rig| {
        redis.order("CONFIG SET maxmemory 1");
        until("a complaint", || rig.read("0.log").contains("OOM"));
        redis.order("CONFIG SET maxmemory 0");
    });
    rig.assert_every_second_ran_once("a");
}

#[test]
fn half_open_connections_are_replaced() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    survives(&proxy.redis_url(), |_| proxy.cut(false)).assert_every_second_ran_once("a");
}

#[test]
fn a_primary_that_is_demoted_with_its_sockets_open_is_left() {
    let redis = Redis::start();
    let (replica, proxy) = (redis.replica(""), Proxy::to(redis.port));
    let rig = survives(&proxy.redis_url(), |_| {
        replica.order("REPLICAOF NO ONE");
        proxy.point_at(replica.port);
        redis.order(&format!("REPLICAOF 127.0.0.1 {}", replica.port));
    });
    rig.assert_every_second_ran_once("a");
}

#[test]
fn a_deposed_primary_that_still_takes_writes_grants_nothing() {
    let redis = Redis::start();
    let (replica, proxy) = (redis.replica(""), Proxy::to(redis.port));
    survives(&proxy.redis_url(), |rig| {
        proxy.point_at(replica.port);
        replica.order("REPLICAOF NO ONE");
        let _newcomer = rig.node("newcomer");
        rig.await_more("a", 3);
    });
}

#[test]
fn a_replica_that_freezes_or_restarts_kills_no_job() {
    let redis = Redis::start();
    let (mut replica, rig) =
        (redis.replica(""), Rig::new(&redis.url(), &manual("a", "./work.sh 140", "lease = '3s'")));
    let (_node, _) = (rig.node("0"), rig.ok("trigger a"));
    rig.await_events("a", Step::Start, 1);
    replica.process.signal(Signal::STOP);
    pause(3_000);
    replica.process.kill();
    pause(2_000);
    replica.restart();
    assert_eq!(rig.await_outcomes("a", 1), ["succeeded"]);
}

#[test]
fn replica_acks_accepts_nothing_less() {
    let redis = Redis::start();
    let rig = Rig::new(&redis.url(), &format!("replica_acks = 1\n{}", ticker()));
    let node = rig.node_with("0", &[]);
    node.await_log("0 replicas acknowledged the write, and replica_acks is 1");
    assert!(rig.ledger().is_empty() && rig.run("doctor").code == 1);
    let _replica = redis.replica("");
    rig.await_more("a", 3);
    rig.assert_every_second_ran_once("a");
}

#[test]
fn sentinel_failovers_repeat_no_tick_and_lose_none() {
    let mut group = Sentinels::start();
    let rig = survives(&group.url(), |rig| {
        group.force_failover();
        group.await_health();
        rig.await_more("a", 2);
        let primary = group.primary();
        group.servers[primary].process.kill();
    });
    rig.assert_every_second_ran_once("a");
}

#[test]
fn a_cluster_failover_and_a_moving_slot_repeat_no_tick_and_lose_none() {
    let cluster = Cluster::start();
    let rig = survives(&cluster.url(), |rig| {
        let [old, other, _, promoted] = &cluster.servers[..] else { unreachable!() };
        promoted.order("CLUSTER FAILOVER");
        until("the failover", || {
            promoted.info_has("role:master") && old.info_has("role:slave") && cluster.is_healthy()
        });
        rig.await_more("a", 3);
        let slot: u16 = promoted.call("CLUSTER KEYSLOT {test}");
        until("the import", || {
            other
                .try_call::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(3)))
                .is_ok()
        });
        promoted.order(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(1)));
        rig.await_more("a", 2);
        // With some keys moved nothing can run, and with all of them every request is redirected.
        for key in promoted.call::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 10")) {
            promoted.order(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", other.port));
            pause(300);
        }
        rig.await_more("a", 4);
        [other, promoted].iter().for_each(|server| {
            server.order(&format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(1)))
        });
    });
    rig.assert_every_second_ran_once("a");
}

#[test]
fn doctor_names_the_promise_and_the_change() {
    let redis = Redis::with("maxmemory-policy allkeys-lru\nrename-command CONFIG \"\"");
    let ran = Rig::new(&redis.url(), "").run("doctor --json");
    let findings: Vec<serde_json::Value> = serde_json::from_str(&ran.out).unwrap();
    let checks: Vec<_> =
        findings.iter().map(|finding| finding["check"].as_str().unwrap()).collect();
    assert_eq!(
        (ran.code, checks),
        (1, vec!["version", "eviction", "persistence", "replicas", "latency", "clock"])
    );
    assert!(findings[1]["level"] == "error" && findings[1]["promise"] == "Once, Accounted");
    assert!(findings[1]["change"].as_str().unwrap().contains("noeviction"));
    assert_eq!(redis.call::<u64>("DBSIZE"), 0);
}
