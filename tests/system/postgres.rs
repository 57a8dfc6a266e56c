//! PostgreSQL as the store, and as the ledger that a fencing token protects.

use crate::rig::{Rig, SOLOCRON, example, job};
use crate::support::checker::Rules;
use crate::support::postgres::Postgres;
use crate::support::proxy::{Fault, Proxy, is_claim};
use crate::support::until;

fn ticker() -> String {
    job("a", "@every 1s", "./work.sh 0", "catch_up = 'all'")
}

#[test]
fn ten_nodes_create_the_tables_together_through_pgbouncer() {
    let postgres = Postgres::start();
    let (_pooler, port) = postgres.pgbouncer();
    let rig = Rig::new(&Postgres::url_at(port), &ticker());
    let nodes: Vec<_> = (0..10).map(|number| rig.node_with(&number.to_string(), &[])).collect();
    nodes.iter().for_each(|node| node.await_log("INFO ready"));
    rig.await_more("a", 3);
    rig.assert_promises(Rules::every("a", 1), false);
    assert_eq!(postgres.query("SELECT version FROM solocron_format"), "2");
    assert!(
        nodes
            .iter()
            .all(|node| !node.log().contains("already exists")
                && !node.log().contains("concurrently"))
    );
}

#[test]
fn a_commit_with_no_answer_and_a_killed_server_repeat_no_tick_and_lose_none() {
    let mut postgres = Postgres::start();
    let proxy = Proxy::to(postgres.port);
    let rig = Rig::new(&Postgres::url_at(proxy.port), &ticker());
    let node = rig.node("0");
    rig.await_more("a", 1);
    proxy.trap(is_claim, Fault::DropReply);
    node.await_log("the result of a claim is unknown");
    rig.await_more("a", 3);
    postgres.crash_and_restart();
    rig.await_more("a", 4);
    rig.assert_promises(Rules::every("a", 1), false);
    rig.assert_every_second_ran_once("a");
    assert!(!node.log().contains("claims wait"), "a durable store needs no wait");
}

#[test]
fn a_commit_that_no_synchronous_standby_confirmed_is_unknown() {
    let postgres = Postgres::start();
    let rig = Rig::new(&postgres.url(), &crate::rig::manual("a", "./work.sh 0", ""));
    rig.ok("pause a");
    postgres.query("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    postgres.query("SELECT pg_reload_conf()");
    until("the setting", || postgres.query("SHOW synchronous_standby_names") == "absent");
    crate::support::pause(500);
    let mut action = rig.spawn("action", &mut rig.command(&["resume", "a"]));
    until("the commit to wait", || {
        postgres.query(
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        ) == "t"
    });
    assert_eq!(action.exit_code(), Some(1));
    assert!(action.log().contains("may not be replicated"));
}

#[test]
fn tls_verifies_the_server_and_presents_a_client_certificate() {
    let postgres = Postgres::with_tls();
    let at = postgres.folder.path().display();
    let url = |host: &str, options: &str| {
        format!(
            "{}?sslcert={at}/cert.pem&sslkey={at}/key.pem&{options}",
            postgres.url().replace("127.0.0.1", host)
        )
    };
    let rig = Rig::new(
        &url("127.0.0.1", &format!("sslmode=verify-full&sslrootcert={at}/ca.pem")),
        &ticker(),
    );
    let _node = rig.node("0");
    rig.await_more("a", 1);
    for (host, options, code) in [
        ("localhost", format!("sslrootcert={at}/ca.pem"), 1),
        ("localhost", format!("sslmode=verify-ca&sslrootcert={at}/ca.pem"), 0),
        ("127.0.0.1", "sslmode=verify-full".into(), 1),
        ("127.0.0.1", "sslmode=require".into(), 0),
        ("127.0.0.1", "sslmode=disable".into(), 1),
    ] {
        assert_eq!(
            rig.run(&format!("doctor --store {}", url(host, &options))).code,
            code,
            "{host} {options}"
        );
    }
}

#[test]
fn the_settlement_example_refuses_the_late_write_and_balances() {
    let mut command =
        std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/settlement/run"));
    command
        .env("SOLOCRON", SOLOCRON)
        .env("SETTLEMENT_NODE", example("settlement"))
        .env("PORT", crate::support::free_port().to_string());
    let ran = crate::rig::Ran::from(command.output().unwrap());
    assert_eq!(ran.code, 0, "{}\n{}", ran.out, ran.err);
    assert_eq!(ran.out.matches("the late write was refused").count(), 2, "{}", ran.out);
    assert_eq!(
        ran.out.matches("paid out 1234567 cents of 1234567, in 1 settlement").count(),
        2,
        "{}",
        ran.out
    );
    assert!(ran.out.contains("solocron_fenced_total 1"), "{}", ran.out);
}
