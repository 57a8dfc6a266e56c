//! Jobs that are a request.

use crate::rig::Rig;
use crate::support::checker::micros;
use crate::support::mocks::{Mock, body, header};
use crate::support::proxy::Proxy;
use crate::support::redis::Redis;
use crate::support::{Process, free_port, until, write_certificates};

fn http_job(name: &str, http: &str, settings: &str) -> String {
    format!(
        "[[job]]\nname = '{name}'\nschedule = '0 0 0 1 1 * 2200'\nhttp = {http}\nbackoff = '10ms'\n{settings}\n"
    )
}

#[test]
fn a_retry_keeps_the_key_raises_the_token_and_honours_retry_after() {
    let server = Mock::http(|request, count| {
        if count == 0 {
            "503 Busy\nretry-after: 2".into()
        } else {
            format!("409 Conflict\n\n{request}")
        }
    });
    let http = format!(
        "{{ url = '{}/pay?k=${{file:odd}}', method = 'put', body = '{{}}', accept_status = [200, 409], headers = {{ Authorization = 'Bearer ${{file:key}}' }} }}",
        server.url()
    );
    let rig = Rig::embedded(&http_job("zahlung-ü", &http, "retries = 1"));
    rig.write("key", "very-secret\n");
    rig.write("odd", "odd secret");
    let node = rig.node("0");
    rig.ok("trigger zahlung-ü --wait");
    let ([first, second], history) =
        (<[String; 2]>::try_from(server.received()).unwrap(), rig.history("zahlung-ü"));
    assert!(
        first.starts_with("PUT /pay?k=odd%20secret ")
            && body(&first) == "{}"
            && header(&first, "authorization") == Some("Bearer very-secret")
    );
    let tick = history[0]["tick"].as_str().unwrap();
    for (request, row) in [&first, &second].into_iter().zip(&history) {
        assert_eq!(
            header(request, "idempotency-key"),
            Some(&*format!("test:zahlung-%C3%BC:{tick}"))
        );
        assert_eq!(
            (header(request, "solocron-job"), header(request, "solocron-tick")),
            (Some("zahlung-%C3%BC"), Some(tick))
        );
        assert_eq!(header(request, "solocron-attempt"), Some(&*row["attempt"].to_string()));
        assert_eq!(
            header(request, "solocron-fencing-token"),
            Some(&*row["fencing_token"].to_string())
        );
    }
    assert!(history[1]["fencing_token"].as_i64() > history[0]["fencing_token"].as_i64());
    assert!(
        micros(history[1]["started_at"].as_str().unwrap())
            >= micros(history[0]["finished_at"].as_str().unwrap()) + 2_000_000
    );
    let echoed = rig.ok("logs zahlung-ü").out + &node.log();
    assert!(
        echoed.contains("Bearer [secret]")
            && !echoed.contains("very-secret")
            && !echoed.contains("odd")
    );
}

#[test]
fn unanswered_is_interrupted_and_never_resent_while_unsent_is_failed() {
    let server = Mock::http(|_, _| "hang up".into());
    let nowhere = format!("'http://127.0.0.1:{}/?key=very-secret'", free_port());
    let rig = Rig::embedded(
        &(http_job("unanswered", &format!("'{}'", server.url()), "retries = 2")
            + &http_job("unsent", &nowhere, "retries = 1")),
    );
    let node = rig.node("0");
    assert_eq!(
        (rig.run("trigger unanswered --wait").code, rig.run("trigger unsent --wait").code),
        (1, 1)
    );
    assert_eq!(
        (rig.await_outcomes("unanswered", 1), server.received().len()),
        (vec!["interrupted".into()], 1)
    );
    assert_eq!(rig.await_outcomes("unsent", 2), ["failed", "failed"]);
    assert!(!(node.log() + &rig.ok("history unsent").out).contains("very-secret"));
}

#[test]
fn losing_the_lease_aborts_the_request() {
    let (redis, server) = (Redis::start(), Mock::http(|_, _| "hang".into()));
    let proxy = Proxy::to(redis.port);
    let rig = Rig::new(&proxy.redis_url(), &http_job("a", &format!("'{}'", server.url()), ""));
    let (_node, _) = (rig.node("0"), rig.ok("trigger a"));
    server.await_received(1);
    proxy.cut(true);
    assert_eq!(server.await_received(2)[1], "closed");
}

#[test]
fn redirects_stay_within_the_origin_and_a_response_is_bounded() {
    let other = Mock::http(|_, _| "200 OK".into());
    let elsewhere = other.url();
    let server = Mock::http(move |request, _| match request.split(' ').nth(1).unwrap() {
        "/away" => format!("307 Go\nlocation: {elsewhere}"),
        "/login" => "302 Found\nlocation: /large".into(),
        "/near" => "308 Go\nlocation: /large".into(),
        _ => format!("200 OK\n\n{}", "line\n".repeat(2_000_000)),
    });
    let jobs = ["away", "login", "near"].map(|path| {
        http_job(
            path,
            &format!("{{ url = '{}/{path}', headers.x-api-key = 'k' }}", server.url()),
            "",
        )
    });
    let rig = Rig::embedded(&jobs.concat());
    let _node = rig.node("0");
    assert_eq!(
        ["away", "login", "near"].map(|job| rig.run(&format!("trigger {job} --wait")).code),
        [1, 1, 0]
    );
    assert!(other.received().is_empty());
    let stored = rig.ok("logs near").out;
    assert!(stored.len() < 40_000 && stored.ends_with("was not read]\n"));
}

#[test]
fn a_private_ca_is_trusted_only_where_it_is_named() {
    let port = free_port();
    let http = |ca| format!("{{ url = 'https://127.0.0.1:{port}', method = 'GET'{ca} }}");
    let rig = Rig::embedded(
        &(http_job("trusting", &http(", ca = 'ca.pem'"), "") + &http_job("wary", &http(""), "")),
    );
    write_certificates(rig.folder.path());
    let mut openssl = std::process::Command::new("openssl");
    openssl.args([
        "s_server",
        "-www",
        "-cert",
        "cert.pem",
        "-key",
        "key.pem",
        "-accept",
        &format!("127.0.0.1:{port}"),
    ]);
    let _server = Process::start(openssl.current_dir(rig.folder.path()), &rig.path("server.log"));
    until("the server", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let _node = rig.node("0");
    rig.ok("trigger trusting --wait");
    assert!(rig.run("trigger wary --wait").out.contains("certificate"));
}
