//! `Locks` and `solocron lock`.

use crate::rig::{Ran, Rig, SOLOCRON, is_alive, manual};
use crate::support::checker::Step;
use crate::support::postgres::Postgres;
use crate::support::proxy::{Fault, Proxy, contains};
use crate::support::redis::Redis;
use crate::support::{PATIENCE, eventually, until};
use futures_util::StreamExt;
use rustix::process::Signal;
use solocron::{LockError, Locks, Release};
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

const LEASE: Duration = Duration::from_secs(2);

fn thirty_processes_count_to_thirty(store: &str) {
    let rig = Rig::new(store, "");
    rig.write("counter", "0");
    let raise = "n=$(cat counter); sleep 0.02; echo $((n + 1)) > counter; echo $SOLOCRON_FENCING_TOKEN >> tokens";
    let arguments = ["lock", "counter", "--wait", "60s", "--lease", "5s", "--", "sh", "-c", raise];
    let mut contenders: Vec<_> =
        (0..30).map(|_| rig.spawn("contender", &mut rig.command(&arguments))).collect();
    assert!(contenders.iter_mut().all(|contender| contender.exit_code() == Some(0)));
    assert_eq!(rig.read("counter"), "30\n");
    assert!(
        rig.read("tokens")
            .lines()
            .map(|token| token.parse::<i64>().unwrap())
            .is_sorted_by(|a, b| a < b)
    );
}

#[test]
fn thirty_processes_count_to_thirty_on_sqlite() {
    thirty_processes_count_to_thirty("sqlite:locks.db");
}

#[test]
fn thirty_processes_count_to_thirty_on_redis() {
    thirty_processes_count_to_thirty(&Redis::start().url());
}

#[test]
fn thirty_processes_count_to_thirty_on_postgres() {
    thirty_processes_count_to_thirty(&Postgres::start().url());
}

#[test]
fn the_command_gets_stdio_signals_and_its_exit_code_through() {
    let rig = Rig::embedded("");
    let mut cat = rig
        .command(&["lock", "a", "--", "sh", "-c", "cat; exit 7"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    cat.stdin.take().unwrap().write_all(b"hello").unwrap();
    let ran = Ran::from(cat.wait_with_output().unwrap());
    assert_eq!((ran.code, &*ran.out), (7, "hello"));
    assert_eq!(rig.run("lock a -- no-such-program").code, 127);

    let mut holder = rig.spawn(
        "holder",
        &mut rig.command(&[
            "lock",
            "a",
            "--",
            "sh",
            "-c",
            "trap 'exit 9' TERM; echo holding; sleep 120 & wait",
        ]),
    );
    holder.await_log("holding");
    let refused = rig.run("lock a --wait 200ms -- true");
    assert!(refused.code == 75 && refused.err.contains("is held by"), "{refused:?}");
    holder.signal(Signal::TERM);
    assert_eq!(holder.exit_code(), Some(9));
    rig.ok("lock a -- true");
}

#[test]
fn a_nested_lock_re_enters_and_so_does_one_inside_a_job_that_holds_it() {
    let rig = Rig::embedded(&manual("a", &format!("{SOLOCRON} lock x -- true"), "locks = ['x']"));
    rig.ok(&format!("lock x -- {SOLOCRON} lock y -- {SOLOCRON} lock x -- true"));
    let _node = rig.node("0");
    rig.ok("trigger a --wait");
}

#[test]
fn a_job_waits_for_the_same_lock_and_a_frozen_holder_loses_its_command() {
    let rig = Rig::embedded(&manual(
        "a",
        "ps -o stat= -p $(cat pid) | grep -v Z > survivor; ./work.sh 0",
        "locks = ['x']",
    ));
    let mut holder = rig.spawn(
        "holder",
        &mut rig.command(&[
            "lock",
            "x",
            "--lease",
            "2s",
            "--",
            "sh",
            "-c",
            "trap '' TERM; echo $$ > pid; exec sleep 120",
        ]),
    );
    let pid = eventually("the command", || Some(rig.read("pid")).filter(|pid| pid.ends_with('\n')));
    let (_node, _) = (rig.node("0"), rig.ok("trigger a"));
    crate::support::pause(2_500);
    assert!(is_alive(&pid) && rig.ledger().is_empty());
    holder.signal(Signal::STOP);
    rig.await_events("a", Step::Succeed, 1);
    assert_eq!(rig.read("survivor"), "");
    holder.signal(Signal::CONT);
    assert_eq!(holder.exit_code(), Some(137));
}

/// A client behind a proxy and one that is not, on a Redis whose first epoch has been waited out.
async fn clients() -> (Redis, Proxy, Locks, Locks) {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    let (behind, direct) = (
        Locks::open(&proxy.redis_url(), "test").unwrap(),
        Locks::open(&redis.url(), "test").unwrap(),
    );
    let began = Instant::now();
    behind
        .lock("first")
        .lease(LEASE)
        .run(async |_| ())
        .await
        .expect("a new store is waited for, not reported as held");
    assert!(began.elapsed() >= LEASE * 9 / 10);
    (redis, proxy, behind, direct)
}

fn records(redis: &Redis) -> u64 {
    redis.call::<u64>("HLEN solocron:{test}:records") - 1
}

#[tokio::test]
async fn an_unknown_grant_is_released_even_if_the_caller_has_gone() {
    let (redis, proxy, behind, _) = clients().await;
    proxy.trap(|request| contains(request, b"l\ta"), Fault::DropReply);
    assert!(matches!(behind.lock("a").lease(LEASE).acquire().await, Err(LockError::Unknown(_))));
    until("the cleanup", || records(&redis) == 0);
    for fault in [Fault::DropReply, Fault::DelayReply(Duration::from_millis(300))] {
        proxy.trap(|request| contains(request, b"l\tb"), fault);
        assert!(
            tokio::time::timeout(
                Duration::from_millis(50),
                behind.lock("b").lease(LEASE).acquire()
            )
            .await
            .is_err()
        );
        until("the grant", || proxy.has_sprung());
        crate::support::pause(100);
        until("the cleanup", || records(&redis) == 0);
    }
}

#[tokio::test]
async fn the_token_fires_before_another_can_acquire_and_a_dead_store_is_never_held() {
    let (_redis, proxy, behind, direct) = clients().await;
    let guard = behind.lock("a").lease(LEASE).acquire().await.unwrap();
    tokio::time::sleep(LEASE * 2).await;
    assert!(!guard.cancellation().is_cancelled() && !guard.remaining().is_zero());
    let work = behind.lock("b").lease(LEASE).run(async |_| {
        proxy.cut(true);
        std::future::pending::<()>().await
    });
    assert!(matches!(work.await, Err(LockError::Lost)));
    let successor = direct.lock("a").lease(LEASE).wait(PATIENCE).acquire().await.unwrap();
    assert!(
        guard.cancellation().is_cancelled()
            && guard.remaining().is_zero()
            && successor.fencing_token() > guard.fencing_token()
    );
    assert_eq!(guard.release().await, Release::AlreadyLost);
    assert!(matches!(behind.lock("a").lease(LEASE).acquire().await, Err(LockError::Unknown(_))));
}

#[tokio::test]
async fn a_release_says_when_it_is_unconfirmed_and_max_hold_ends_renewal() {
    let (_redis, proxy, behind, direct) = clients().await;
    let bounded = direct
        .lock("bounded")
        .lease(LEASE)
        .max_hold(Duration::from_millis(300))
        .acquire()
        .await
        .unwrap();
    let guard = behind.lock("a").lease(LEASE).acquire().await.unwrap();
    proxy.cut(true);
    assert_eq!(guard.release().await, Release::Unconfirmed);
    assert!(bounded.cancellation().is_cancelled());
    drop(direct.lock("bounded").lease(LEASE).wait(PATIENCE).acquire().await.unwrap());
}

#[tokio::test]
async fn several_names_are_taken_all_or_none_and_contention_is_listed() {
    let (_redis, _proxy, locks, _) = clients().await;
    let holder = locks.holder();
    let b = holder.lock("b").lease(LEASE).acquire().await.unwrap();
    for _ in 0..2 {
        assert!(
            matches!(locks.lock_all(["a", "b"]).lease(LEASE).acquire().await, Err(LockError::Held { name, .. }) if name == "b")
        );
    }
    assert_eq!(locks.most_contended(5), [("b".to_owned(), 2)]);
    let both = holder.lock_all(["a", "b"]).lease(LEASE).acquire().await.unwrap();
    assert_eq!(b.release().await, Release::StillHeld);
    assert!(locks.lock("b").lease(LEASE).acquire().await.is_err());
    drop(both);
    drop(locks.lock_all(["a", "b"]).lease(LEASE).wait(PATIENCE).acquire().await.unwrap());
}

#[tokio::test]
async fn names_leave_nothing_behind_and_each_step_is_one_round_trip() {
    let (redis, proxy, behind, direct) = clients().await;
    let before = proxy.requests();
    let mut last_token = 0;
    for _ in 0..20 {
        let token = behind
            .lock("again")
            .lease(LEASE)
            .run(async |guard| guard.fencing_token())
            .await
            .unwrap();
        assert!(token > std::mem::replace(&mut last_token, token));
    }
    // A sweep, which one client in a hundred starts with, may add three.
    assert!((40..=43).contains(&(proxy.requests() - before)));
    let direct = &direct;
    let each = |number: u32| async move {
        direct
            .lock(format!("order-{number}"))
            .lease(LEASE)
            .wait(PATIENCE)
            .acquire()
            .await
            .unwrap()
            .release()
            .await
    };
    let names = std::env::var("NAMES").map_or(5_000, |names| names.parse().unwrap());
    assert_eq!(
        futures_util::stream::iter(0..names).map(each).buffer_unordered(200).count().await,
        names as usize
    );
    assert_eq!(
        records(&redis)
            + redis.call::<u64>("ZCARD solocron:{test}:announced")
            + redis.call::<u64>("HLEN solocron:{test}:notes"),
        2
    );
}

#[test]
fn signals_are_heeded_as_flock_heeds_them() {
    use std::os::unix::process::ExitStatusExt;
    let rig = Rig::embedded("");
    let script = "touch held; until test -e go; do sleep 0.1; done";
    let mut nohup = std::process::Command::new("nohup");
    nohup.args([crate::rig::SOLOCRON, "lock", "a", "--", "sh", "-c", script]);
    let mut holder = rig.spawn("holder", nohup.current_dir(rig.folder.path()));
    until("the lock", || rig.path("held").exists());
    holder.signal(Signal::HUP);
    rig.write("go", "");
    assert_eq!(holder.exit_code(), Some(0));
    let interrupted = rig
        .command(&["lock", "a", "--", "perl", "-e", "$SIG{INT} = 'DEFAULT'; kill INT => $$"])
        .status();
    assert_eq!(interrupted.unwrap().signal(), Some(libc::SIGINT));
}

#[tokio::test]
async fn a_dropped_guard_cancels_and_a_waiting_holder_can_still_re_enter() {
    let folder = crate::support::folder();
    let locks =
        Locks::open(&format!("sqlite:{}/locks.db", folder.path().display()), "test").unwrap();
    let (holder, other) = (locks.holder(), locks.lock("b").acquire().await.unwrap());
    let _outer = holder.lock("a").acquire().await.unwrap();
    let waiting = holder.lock("b").wait(Duration::from_secs(60)).acquire();
    let (waited, ()) = tokio::join!(waiting, async {
        assert_eq!(holder.lock("a").acquire().await.unwrap().count(), 2);
        let cancellation = other.cancellation().clone();
        drop(other);
        assert!(cancellation.is_cancelled());
    });
    assert_eq!(waited.unwrap().count(), 1);
}
