//! Looking, acting and reloading, from the command line.

use crate::rig::{Rig, job, manual};
use crate::support::checker::Step;
use crate::support::postgres::Postgres;
use crate::support::redis::Redis;
use crate::support::until;
use rustix::process::Signal;
use serde_json::json;

/// Did last night's settlement run, where, what did it print, and run it again.
fn the_night_story(store: &str) {
    let settle = "echo settling $SOLOCRON_DATE; echo $SOLOCRON_IDEMPOTENCY_KEY >> keys; test -e mended || { echo no funds >&2; exit 4; }";
    let settings = "timezone = 'Asia/Tokyo'\nidempotency_key = 'settle:{date}'";
    let rig = Rig::new(
        store,
        &(job("settle", "30 2 29 2 *", settle, settings)
            + "[[job]]\nname = 'reconcile'\nafter = 'settle'\ncommand = 'echo $SOLOCRON_DATE > reconciled'"),
    );
    let _nodes = rig.three_nodes();
    assert_eq!(rig.run("rerun settle --tick 2024-02-29 --wait").code, 4);
    assert_eq!(rig.await_outcomes("reconcile", 1), ["skipped"]);
    let status = &rig.json("status")[1];
    assert_eq!(
        [&status["state"], &status["last_outcome"], &status["last_tick"]],
        ["failing", "failed", "2024-02-28T17:30:00Z"]
    );
    assert!(rig.ok("status").out.contains("02:30:00 JST  in "));
    assert_eq!(
        rig.json("nodes").as_array().unwrap().iter().filter(|node| node["alive"] == true).count(),
        3
    );
    assert_eq!(rig.ok("logs settle").out, "settling 2024-02-29\nno funds\n");
    rig.write("mended", "");
    let rerun = rig.json("rerun settle --tick last --wait");
    assert!(rerun["attempt"] == 2 && rerun["requested_by"].as_str().unwrap().contains('@'));
    assert_eq!(rig.await_outcomes("reconcile", 2), ["skipped", "succeeded"]);
    assert_eq!(
        rig.read("keys") + &rig.read("reconciled"),
        "settle:2024-02-29\nsettle:2024-02-29\n2024-02-29\n"
    );
    assert!(rig.ok("logs settle --attempt 1").out.contains("no funds"));
    assert_eq!(rig.json("status settle")["actions"][0]["what"], "rerun 2024-02-28T17:30:00Z");
}

#[test]
fn the_night_story_on_sqlite() {
    the_night_story("sqlite:jobs.db");
}

#[test]
fn the_night_story_on_redis() {
    the_night_story(&Redis::start().url());
}

#[test]
fn the_night_story_on_postgres() {
    the_night_story(&Postgres::start().url());
}

#[test]
fn a_backfill_previews_runs_in_order_and_leaves_out_what_succeeded() {
    let rig = Rig::embedded(&job("a", "0 12 29 2 *", "echo $SOLOCRON_DATE >> dates", ""));
    let _node = rig.node("0");
    rig.ok("rerun a --tick 2016-02-29T12:00:00Z --wait");
    let range = "backfill a --from 2010-01-01 --to 2024-02-29";
    let preview = json!({ "job": "a", "ticks": 3, "first": "2012-02-29T12:00:00Z", "last": "2024-02-29T12:00:00Z", "already_succeeded": 1 });
    assert_eq!(rig.json(&format!("{range} --dry-run")), preview);
    rig.ok(range);
    assert_eq!(rig.read("dates"), "2016-02-29\n2012-02-29\n2020-02-29\n2024-02-29\n");
    assert_eq!(rig.json(range)["ticks"], 0);
    assert!(
        rig.run("backfill a --from 2010-01-01 --to 2200-01-01")
            .err
            .contains("has not had its own turn")
    );
    assert_eq!(rig.run("rerun a --tick 2016-02-28").code, 2);
}

#[test]
fn logs_follow_a_running_attempt_and_cancel_ends_it_and_what_waits() {
    let rig = Rig::embedded(&manual(
        "a",
        "echo one; until test -e go; do sleep 0.1; done; echo two; sleep 120",
        "retries = 3",
    ));
    let _node = rig.node("0");
    let tick = rig.json("trigger a")["tick"].as_str().unwrap().to_owned();
    until("it to run", || rig.json("status")[0]["running"]["node"] == "0");
    let mut follower = rig.spawn("follower", &mut rig.command(&["logs", "a", "--follow"]));
    follower.await_log("one\n");
    rig.write("go", "");
    follower.await_log("one\ntwo\n");
    assert_ne!(rig.json("trigger a")["tick"], *tick);
    rig.ok("cancel a --all");
    assert_eq!(follower.exit_code(), Some(0));
    assert_eq!(rig.await_outcomes("a", 2), ["cancelled", "cancelled"]);
    assert_eq!(rig.run("cancel a").code, 1);
}

#[test]
fn a_pause_shows_its_reason_and_actions_say_when_no_node_is_alive() {
    let rig = Rig::embedded(&job("a", "@every 1s", "./work.sh 0", ""));
    assert!(rig.ok("pause a --reason migration").err.contains("no node is alive"));
    assert_eq!(rig.run("trigger a --wait").code, 1);
    let _node = rig.node("0");
    until("the trigger and a skip", || {
        rig.await_outcomes("a", 1).contains(&"skipped".into()) && !rig.ledger().is_empty()
    });
    rig.ok("pause --all --reason other");
    assert!(rig.ok("status").out.contains(": migration"));
    assert_eq!(rig.events("a", Step::Start).len(), 1);
    assert!(rig.ok("resume --all").err.contains("`a` was paused by itself, and stays paused"));
    rig.ok("resume a");
    rig.ok("pause --all");
    rig.ok("resume --all");
    rig.await_more("a", 2);
    assert!(rig.run("pause b").code == 2 && rig.run("history aa").err.contains("did you mean `a`"));
}

#[test]
fn status_shows_nodes_that_disagree() {
    let rig = Rig::embedded(&job("a", "@daily", "true", ""));
    rig.write("new.toml", &rig.job_list(&job("a", "@hourly", "true", "")));
    let _nodes = (rig.node("old"), rig.node_with("new", &["-c", "new.toml"]).ready());
    let status = &rig.json("status")[0];
    assert!(status["nodes_disagree"] == true && status["schedule"] == "@hourly");
}

#[test]
fn a_job_list_is_reloaded_however_it_is_replaced_and_a_broken_one_is_not() {
    let rig = Rig::embedded("");
    let list = |version: &str| {
        let jobs = job(
            "a",
            "@every 1s",
            &format!("echo {version} >> versions; ./work.sh 0"),
            "catch_up = 'all'",
        );
        rig.job_list(&(jobs + &manual("long", "until test -e go; do sleep 0.1; done", "")))
    };
    let swap_link = |name: &str, target: &str| {
        std::os::unix::fs::symlink(target, rig.path("new-link")).unwrap();
        std::fs::rename(rig.path("new-link"), rig.path(name)).unwrap();
    };
    rig.write("solocron.toml", &list("first"));
    let (node, _) = (rig.node("0"), rig.ok("trigger long"));
    for version in ["written", "renamed-1", "renamed-2", "linked-1", "linked-2"] {
        rig.write(&format!("{version}/solocron.toml"), &list(version));
        match version.split('-').next() {
            Some("written") => rig.write("solocron.toml", &list(version)),
            Some("renamed") => {
                std::fs::rename(rig.path(version).join("solocron.toml"), rig.path("solocron.toml"))
                    .unwrap()
            }
            _ => swap_link("..data", version),
        }
        (version == "linked-1").then(|| swap_link("solocron.toml", "..data/solocron.toml"));
        until(version, || rig.read("versions").contains(version));
    }
    node.signal(Signal::HUP);
    until("a reload on SIGHUP", || node.log().matches("reloaded the job list").count() >= 6);
    rig.write("solocron.toml", &list("broken").replace("schedule", "shedule"));
    node.await_log("did you mean `schedule`?");
    node.await_log("the last good one stays in force");
    rig.await_more("a", 2);
    rig.write("go", "");
    assert_eq!(rig.await_outcomes("long", 1), ["succeeded"]);
    rig.assert_every_second_ran_once("a");
    assert!(!rig.read("versions").contains("broken"));
}

#[test]
fn a_backfill_neither_hides_the_last_failure_nor_becomes_the_last_tick() {
    let command = "echo $SOLOCRON_DATE >> dates; test $SOLOCRON_DATE != 2024-02-29 -o -e mended";
    let rig = Rig::embedded(&job("a", "0 12 29 2 *", command, ""));
    let _node = rig.node("0");
    rig.run("rerun a --tick 2024-02-29 --wait");
    rig.ok("backfill a --from 2020-01-01 --to 2020-12-31");
    assert_eq!(rig.json("status")[0]["state"], "failing");
    rig.write("mended", "");
    rig.ok("rerun a --tick last --wait");
    assert_eq!(rig.json("status")[0]["state"], "ok");
    assert!(rig.run("rerun a --tick last").err.contains("to run it again, pass --tick"));
    assert!(rig.ok("rerun a --tick 2024-02-29 --wait").err.contains("already succeeded"));
    assert_eq!(rig.read("dates"), "2024-02-29\n2020-02-29\n2024-02-29\n2024-02-29\n");
}

#[test]
fn a_dependant_that_was_run_by_hand_is_not_released_again() {
    let dependant = "[[job]]\nname = 'b'\nafter = 'a'\ncommand = 'echo $SOLOCRON_DATE >> dates'";
    let rig = Rig::embedded(&(job("a", "0 12 29 2 *", "test -e mended", "") + dependant));
    let _node = rig.node("0");
    rig.run("rerun a --tick 2020-02-29 --wait");
    rig.await_outcomes("b", 1);
    rig.ok("rerun b --tick last --wait");
    rig.write("mended", "");
    rig.ok("backfill a --from 2020-01-01 --to 2024-12-31");
    until("the later tick", || rig.read("dates").contains("2024"));
    assert_eq!(rig.read("dates"), "2020-02-29\n2024-02-29\n");
}

#[test]
fn a_trigger_is_waited_for_and_followed_while_a_new_redis_is_waited_out() {
    let redis = Redis::start();
    let rig = Rig::new(&redis.url(), &manual("a", "echo $SOLOCRON_TICK", "lease = '5s'"));
    let _node = rig.node_with("0", &[]);
    until("the node", || rig.json("nodes")[0]["alive"] == true);
    rig.ok("trigger a --wait");
    let tick = rig.json("trigger a")["tick"].as_str().unwrap().to_owned();
    assert_eq!(rig.ok("logs a --follow").out.trim(), tick);
}
