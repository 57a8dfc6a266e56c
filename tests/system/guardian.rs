//! Process trees and output. Only Linux can follow a process out of its group.
#![cfg(target_os = "linux")]

use crate::rig::{Node, Rig, SOLOCRON, example, is_alive, job, manual};
use crate::support::checker::Step;
use crate::support::redis::Redis;
use crate::support::{Process, eventually, now_micros, pause, until};
use rustix::process::{Pid, Signal, kill_process};
use std::process::{Command, Stdio};

/// A child, one that ignores SIGTERM, one in its own session, and an orphan in its own session with
/// no environment and no descriptors. A second attempt lists those that are still alive.
const FAMILY: &str = r#"
if [ "$SOLOCRON_ATTEMPT" != 1 ]; then
  for pid in $(cat pids); do if grep -qsv ') Z ' /proc/$pid/stat; then echo $pid; fi; done > survivors
  exec ./work.sh 0
fi
sleep 120 & echo $! >> pids
(trap '' TERM; exec sleep 120) & echo $! >> pids
setsid sleep 120 & echo $! >> pids
(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 120' <&- >&- 2>&- &)
echo $$ >> pids
wait"#;

fn await_family(rig: &Rig) -> Vec<String> {
    eventually("five processes", || {
        Some(rig.read("pids").lines().map(String::from).collect::<Vec<_>>())
            .filter(|pids| pids.len() == 5)
    })
}

fn family_dies_before_the_takeover(start_holder: impl Fn(&Rig) -> Node, fault: impl Fn(&Node)) {
    let redis = Redis::start();
    let rig = Rig::new(&redis.url(), &manual("a", FAMILY, "idempotent = true"));
    let holder = start_holder(&rig);
    until("the trigger", || rig.run("trigger a").code == 0);
    assert!(await_family(&rig).iter().all(|pid| is_alive(pid)));
    let _successor = rig.node("successor");
    fault(&holder);
    rig.await_events("a", Step::Succeed, 1);
    assert_eq!(rig.read("survivors"), "");
    assert_eq!(rig.await_outcomes("a", 2), ["interrupted", "succeeded"]);
}

#[test]
fn a_killed_node_leaves_no_process_behind() {
    family_dies_before_the_takeover(|rig| rig.node("holder"), |node| node.signal(Signal::KILL));
}

#[test]
fn a_frozen_node_leaves_no_process_behind() {
    family_dies_before_the_takeover(|rig| rig.node("holder"), |node| node.signal(Signal::STOP));
}

#[test]
fn a_program_that_embeds_a_node_gets_a_guardian_too() {
    let start = |rig: &Rig| {
        rig.spawn(
            "holder",
            Command::new(example("chaos_node")).arg("holder").current_dir(rig.folder.path()),
        )
        .ready()
    };
    family_dies_before_the_takeover(start, |node| node.signal(Signal::KILL));
}

#[test]
fn when_the_guardian_dies_the_node_kills_its_attempts_and_goes_on() {
    let kill_guardian = |node: &Node| {
        kill_process(Pid::from_raw(node.children()[0]).unwrap(), Signal::KILL).unwrap()
    };
    family_dies_before_the_takeover(|rig| rig.node("holder"), kill_guardian);
}

#[test]
fn a_timeout_kills_the_whole_family() {
    let rig = Rig::embedded(&manual("a", FAMILY, "timeout = '2s'\nkill_after = '300ms'"));
    let _node = rig.node("0");
    assert_ne!(rig.run("trigger a --wait").code, 0);
    assert_eq!(rig.await_outcomes("a", 1), ["timed_out"]);
    assert!(!await_family(&rig).iter().any(|pid| is_alive(pid)));
}

#[test]
fn a_background_child_holds_the_attempt_open_and_a_daemon_does_not() {
    let rig =
        Rig::embedded(&manual("a", "setsid sleep 120 & echo $! > daemon; ./work.sh 60 &", ""));
    let _node = rig.node("0");
    rig.ok("trigger a --wait");
    assert_eq!(rig.events("a", Step::Succeed).len(), 1);
    assert!(is_alive(&rig.read("daemon")));
    kill_process(Pid::from_raw(rig.read("daemon").trim().parse().unwrap()).unwrap(), Signal::KILL)
        .unwrap();
}

#[test]
fn as_pid_1_exit_codes_are_exact_and_no_zombie_stays() {
    let jobs = (0..200).map(|code| {
        job(
            &code.to_string(),
            "@every 2s",
            &format!("(setsid sleep 0.1 &); exit {code}"),
            "lease = '20s'\nquiet = true",
        )
    });
    let rig = Rig::embedded(&jobs.collect::<String>());
    let mut command = Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    let unshare = rig
        .spawn(
            "0",
            command
                .args(["--pid", "--kill-child", "--mount-proc", SOLOCRON, "run"])
                .current_dir(rig.folder.path()),
        )
        .ready();
    assert!(unshare.log().contains(":1 "), "it is not process 1");
    rig.await_outcomes("199", 5);
    rig.ok("pause --all");
    let descendants = |parent: &str| {
        String::from_utf8(
            Command::new("ps").args(["-o", "pid=", "--ppid", parent]).output().unwrap().stdout,
        )
        .unwrap()
    };
    until("only the guardian to be left", || {
        let children = descendants(&unshare.children()[0].to_string());
        children.lines().count() == 1 && descendants(children.trim()).is_empty()
    });
    for code in (0..200).step_by(9) {
        let history = rig.history(&code.to_string());
        assert!(
            history.iter().filter(|row| row["attempt"] == 1).all(|row| row["exit_code"] == code),
            "{history:?}"
        );
    }
}

#[test]
fn a_job_outlives_the_idle_threads_of_its_node() {
    // Tokio retires idle threads after ten seconds.
    let rig = Rig::embedded(&manual("a", "sleep 13", ""));
    let _node = rig.node("0");
    rig.ok("trigger a --wait");
}

fn peak_megabytes(process: &Process) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<u64>()
        .unwrap()
        / 1024
}

#[test]
fn a_gigabyte_without_a_line_break_is_cut_and_marked() {
    let flood = r"printf '\377\376 start '; head -c 512M /dev/zero | tr '\0' '\377' >&2; head -c 512M /dev/zero; printf '\nend'";
    let rig = Rig::embedded(&manual("a", flood, "lease = '3s'"));
    let node = rig.node("0");
    rig.ok("trigger a --wait");
    let output = rig.ok("logs a").out;
    assert!(
        output.starts_with("\u{fffd}\u{fffd} start ")
            && output.ends_with(" bytes cut from the line above]\nend\n"),
        "{output:.100}"
    );
    assert!(output.len() < 64 << 10 && node.log().len() < 128 << 10);
    assert!(peak_megabytes(&node) < 100);
}

#[test]
fn a_log_that_nobody_reads_delays_neither_renewal_nor_cancellation() {
    let noise = "yes $(printf '%01000d' 0) | head -c 200M; ./work.sh 2400";
    let rig = Rig::embedded(
        &(manual("noisy", noise, "lease = '3s'") + &job("quick", "@every 1s", "./work.sh 0", "")),
    );
    let mut node = Process(rig.command(&["run"]).stderr(Stdio::piped()).spawn().unwrap());
    rig.ok("trigger noisy");
    rig.await_events("noisy", Step::Beat, 80);
    rig.ok("cancel noisy");
    assert_eq!(rig.await_outcomes("noisy", 1), ["cancelled"]);
    let ended_at = now_micros();
    rig.await_more("quick", 1);
    pause(200);
    assert!(rig.events("noisy", Step::Beat).iter().all(|beat| beat.at < ended_at));
    assert!(peak_megabytes(&node) < 100);
    node.signal(Signal::TERM);
    assert_eq!(node.exit_code(), Some(0));
}

#[test]
fn a_log_that_is_read_gets_every_line() {
    let rig = Rig::embedded(&manual("a", "seq 50000", "lease = '10s'"));
    let mut node = rig.node("0");
    rig.ok("trigger a --wait");
    node.await_log("| a: 50000");
    node.stop();
    assert_eq!(node.log().matches("| a: ").count(), 50_000);
}

#[test]
fn no_report_is_lost_while_a_frozen_node_leaves_descriptors_unread() {
    let jobs = (0..100).map(|number| {
        job(&format!("j{number}"), "@every 4s", "echo $SOLOCRON_JOB", "lease = '30s'")
    });
    let rig = Rig::embedded(&jobs.collect::<String>());
    // Root is exempt from the limit on unread descriptors.
    let as_others = "setpriv --bounding-set -sys_resource,-sys_admin";
    let prefix = if rustix::process::geteuid().is_root() { as_others } else { "" };
    let line = format!("ulimit -Sn 64; exec {prefix} \"$0\" run");
    let mut shell = Command::new("sh");
    let mut node =
        rig.spawn("0", shell.args(["-c", &line, SOLOCRON]).current_dir(rig.folder.path())).ready();
    let guardian = Pid::from_raw(node.children()[0]).unwrap();
    kill_process(guardian, Signal::STOP).unwrap();
    until("the orders", || node.log().matches(": started").count() >= 100);
    node.signal(Signal::STOP);
    kill_process(guardian, Signal::CONT).unwrap();
    pause(1_000);
    node.signal(Signal::CONT);
    for number in 0..100 {
        node.await_log(&format!("| j{number}: j{number}\n"));
        node.await_log(&format!(" j{number}: succeeded"));
    }
    node.stop();
}
