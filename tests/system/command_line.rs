//! What the commands print, and how they exit.

use crate::rig::{Ran, Rig, job, manual};
use serde_json::{Value, json};
use std::process::Stdio;

#[test]
fn check_shows_each_jobs_next_run_and_touches_no_store() {
    let rig = Rig::embedded(&job("a", "0 30 2 1 1 * 2200", "true", "timezone = 'europe/berlin'"));
    let expected = json!([{ "name": "a", "schedule": "0 30 2 1 1 * 2200", "timezone": "Europe/Berlin", "next": "2200-01-01T01:30:00Z" }]);
    assert_eq!(rig.json("check"), expected);
    assert!(rig.ok("check").out.contains("Wed 2200-01-01 02:30:00 CET"));
    assert_eq!(rig.json("history a"), json!([]));
    assert!(!rig.path("jobs.db").exists());
}

#[test]
fn bad_input_exits_with_2_and_a_failed_operation_with_1() {
    let rig = Rig::embedded("[[job]]\nname = 'a'\n  comand = 'true'\n");
    let ran = rig.run("check");
    assert_eq!(
        (ran.code, &*ran.out, &*ran.err),
        (
            2,
            "",
            "error: solocron.toml:6:3: unknown key `comand` in [[job]]; did you mean `command`?\n"
        )
    );
    rig.write("no-store.toml", &manual("a", "true", ""));
    assert!(rig.run("run -c no-store.toml").err.contains("no store is named"));
    assert!(
        rig.run("run -c no-store.toml --store redis://127.0.0.1:1")
            .err
            .contains("needs a namespace")
    );
    let ran = rig.run(&format!(
        "status --store redis://:hunter2@127.0.0.1:{} --namespace x",
        crate::support::free_port()
    ));
    assert!(
        ran.code == 1 && ran.err.contains("cannot connect") && !ran.err.contains("hunter2"),
        "{ran:?}"
    );
}

#[test]
fn next_explains_and_marks_what_daylight_saving_moves() {
    let rig = Rig::embedded("");
    let next = |json| {
        Ran::from(
            rig.command(&[
                "next",
                "30 2 * * *",
                "--timezone",
                "America/New_York",
                "--after",
                "2027-03-13",
                "--count",
                "2",
            ])
            .args(json)
            .output()
            .unwrap(),
        )
    };
    assert_eq!(
        serde_json::from_str::<Value>(&next(Some("--json")).out).unwrap(),
        json!(["2027-03-13T07:30:00Z", "2027-03-14T07:00:00Z"])
    );
    let expected = "At 02:30.\n\n\
        America/New_York             UTC\n\
        Sat 2027-03-13 02:30:00 EST  2027-03-13T07:30:00Z\n\
        Sun 2027-03-14 03:00:00 EDT  2027-03-14T07:00:00Z  moved: daylight saving skips the scheduled time\n";
    assert_eq!(next(None).out, expected);
}

#[test]
fn a_command_gets_its_variables_and_its_output_reaches_a_json_log() {
    let print = r#"command = ["sh", "-c", "env | grep ^SOLOCRON_ | sort; cat; pwd; printf '\\033[2Jforged'"]"#;
    let rig = Rig::embedded(&format!(
        "[[job]]\nname = 'a'\nschedule = '@every 1s'\n{print}\nstdin = \"in\\n\"\nworkdir = 'sub folder'\nhistory = 2"
    ));
    rig.write("sub folder/file", "");
    let mut node = rig.node_with("n", &["--log-format", "json"]);
    crate::support::until("three runs", || node.log().matches("succeeded").count() >= 3);
    node.stop();
    let history = rig.history("a");
    let (tick, token) = (history[1]["tick"].as_str().unwrap(), &history[1]["fencing_token"]);
    let expected = format!(
        "SOLOCRON_ATTEMPT=1\nSOLOCRON_DATE={}\nSOLOCRON_FENCING_TOKEN={token}\nSOLOCRON_IDEMPOTENCY_KEY=test:a:{tick}\n\
         SOLOCRON_JOB=a\nSOLOCRON_NODE=n\nSOLOCRON_TICK={tick}\nin\n{}\n\u{1b}[2Jforged\n",
        &tick[..10],
        rig.path("sub folder").canonicalize().unwrap().display()
    );
    assert_eq!((history.len(), rig.ok("logs a").out), (2, expected));
    let lines: Vec<Value> =
        node.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["job"] == "a"
        && line["message"] == "in"
        && line["target"] == "solocron::output"));
}

#[test]
fn colour_is_for_terminals_and_a_closed_pipe_is_no_error() {
    let rig = Rig::embedded(&manual("a", "true", ""));
    let check = |variables: &[(&str, &str)]| {
        Ran::from(rig.command(&["check"]).envs(variables.iter().copied()).output().unwrap())
            .out
            .contains('\u{1b}')
    };
    assert_eq!(
        [
            check(&[]),
            check(&[("CLICOLOR_FORCE", "1")]),
            check(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")])
        ],
        [false, true, false]
    );
    let mut long = rig
        .command(&["next", "@hourly", "--count", "20000"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(long.stdout.take());
    let ran = Ran::from(long.wait_with_output().unwrap());
    assert_eq!((ran.code, &*ran.err), (0, ""));
    assert!(
        rig.ok("man").out.contains("SOLOCRON BACKFILL")
            && rig.ok("completions bash").out.contains("--repeat-succeeded")
    );
}

#[test]
fn the_job_lists_in_config_are_valid() {
    let rig = Rig::embedded("");
    for name in ["demo.toml", "billing.toml"] {
        let mut check =
            rig.command(&["check", "-c", &format!("{}/config/{name}", env!("CARGO_MANIFEST_DIR"))]);
        let ran = Ran::from(
            check
                .env("REDIS_PASSWORD", "x")
                .env("BILLING_TOKEN", "x")
                .env("SLACK_WEBHOOK", "http://127.0.0.1/")
                .output()
                .unwrap(),
        );
        assert_eq!(ran.code, 0, "{ran:?}");
    }
}
