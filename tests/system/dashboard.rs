//! Access, health and metrics. `tests/browser` drives the page itself.

use crate::rig::{Rig, manual};
use crate::support::mocks::{body, metric, request};
use crate::support::redis::Redis;
use crate::support::until;
use serde_json::Value;

const OPERATOR: &str = "authorization: Bearer operator-0123456789";
const READER: &str = "authorization: Bearer reader-0123456789";
const JSON: &str = "content-type: application/json";
const TRIGGER: &str = r#"{"action": "trigger", "job": "a \"b\"", "by": "night shift"}"#;

#[test]
fn only_health_and_metrics_are_open_and_a_reader_cannot_act() {
    let top =
        "listen = '127.0.0.1:0'\ntoken = 'operator-0123456789'\nread_token = 'reader-0123456789'\n";
    let rig = Rig::embedded(&(top.to_owned() + &manual("a \"b\"", "echo hi", "")));
    let node = rig.node("0");
    let address = node.address();
    let status = |target, headers: &[&str], body| request(&address, target, headers, body).0;
    for target in ["GET /healthz", "GET /readyz", "GET /metrics"] {
        assert_eq!(status(target, &[], ""), 200);
    }
    for target in [
        "GET /",
        "GET /api/jobs",
        "GET /api/timeline",
        "GET /api/job?name=a+%22b%22",
        "GET /api/output?name=a+%22b%22",
    ] {
        let wrong =
            ["authorization: Bearer operator-012345678", "cookie: token=operator-0123456789"];
        assert_eq!(
            [&[][..], &wrong, &[READER], &[OPERATOR]].map(|headers| status(target, headers, "")),
            [401, 401, 200, 200],
            "{target}"
        );
    }
    let large = TRIGGER.to_owned() + &" ".repeat(17_000);
    assert_eq!(status("POST /api/actions", &[JSON], TRIGGER), 401);
    assert_eq!(status("POST /api/actions", &[READER, JSON], TRIGGER), 403);
    assert_eq!(status("POST /api/actions", &[OPERATOR, JSON], &large), 413);
    assert_eq!(status("POST /api/actions", &[OPERATOR, JSON], TRIGGER), 200);
    let detail = || {
        serde_json::from_str::<Value>(body(
            &request(&address, "GET /api/job?name=a+%22b%22", &[READER], "").1,
        ))
        .unwrap()
    };
    until("the run", || detail()["history"][0]["requested_by"] == "night shift (web)");
    assert_eq!(detail()["history"].as_array().unwrap().len(), 1);
    assert!(
        metric(&address, r#"solocron_job_last_success_timestamp_seconds{name="a \"b\""}"#) > 1e9
    );
    assert_eq!(metric(&address, r#"solocron_claims_total{result="granted"}"#), 1.0);
}

#[test]
fn health_does_not_depend_on_the_store_and_without_a_token_nothing_opens() {
    let mut redis = Redis::start();
    let rig =
        Rig::new(&redis.url(), &("listen = '127.0.0.1:0'\n".to_owned() + &manual("a", "true", "")));
    let node = rig.node("0");
    let status = |target| request(&node.address(), target, &["authorization: Bearer "], "").0;
    assert_eq!(status("GET /api/jobs"), 401);
    redis.process.kill();
    until("it to notice", || status("GET /readyz") == 503);
    assert_eq!((status("GET /healthz"), metric(&node.address(), "solocron_store_up")), (200, 0.0));
}

#[test]
fn ui_makes_a_token_and_prints_the_link() {
    let rig = Rig::embedded("");
    let ui = rig.spawn("ui", &mut rig.command(&["ui"]));
    ui.await_log("Serving");
    let token = ui.log().split_once("#token=").unwrap().1.lines().next().unwrap().to_owned();
    assert_eq!(request(&ui.address(), "GET /api/jobs", &[], "").0, 401);
    assert_eq!(
        request(&ui.address(), "GET /api/jobs", &[&format!("authorization: Bearer {token}")], "").0,
        200
    );
}
