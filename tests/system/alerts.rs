//! Webhooks, mail and pings.

use crate::rig::{Rig, job, manual};
use crate::support::mocks::{Mock, body, header};
use crate::support::redis::Redis;
use crate::support::until;
use serde_json::Value;

fn payloads(server: &Mock, count: usize) -> Vec<Value> {
    server
        .await_received(count)
        .iter()
        .filter_map(|request| serde_json::from_str(body(request)).ok())
        .collect()
}

#[test]
fn a_failure_after_the_last_retry_and_the_recovery_alert_once_for_the_cluster() {
    let (redis, webhook, slack, smtp) = (
        Redis::start(),
        Mock::http(|_, _| "200 OK".into()),
        Mock::http(|_, _| "200 OK".into()),
        Mock::smtp(),
    );
    let channels = format!(
        "[[alert]]\nwebhook = '{}'\n[[alert]]\nslack = '{}'\n[[alert]]\nsmtp = 'smtp://127.0.0.1:{}'\nfrom = 'cron@example.com'\nto = 'ops@example.com'\n",
        webhook.url(),
        slack.url(),
        smtp.port
    );
    let rig = Rig::new(
        &redis.url(),
        &(channels + &manual("<!channel>", "test -e mended", "retries = 2\nbackoff = '10ms'")),
    );
    let _nodes = rig.three_nodes();
    assert_eq!(rig.run("trigger <!channel> --wait").code, 1);
    rig.write("mended", "");
    (0..2).for_each(|_| _ = rig.ok("trigger <!channel> --wait"));
    assert_eq!(rig.await_outcomes("@alerts/webhook", 2), ["succeeded"; 2]);
    let [failed, recovered] = &payloads(&webhook, 2)[..] else {
        panic!("{:?}", webhook.received())
    };
    assert!(
        failed["event"] == "failed"
            && failed["attempt"] == 3
            && failed["exit_code"] == 1
            && failed["namespace"] == "test"
    );
    assert_eq!(recovered["event"], "recovered");
    assert!(
        payloads(&slack, 2)[0]["text"]
            .as_str()
            .unwrap()
            .starts_with("[test] &lt;!channel&gt; failed: exit code 1")
    );
    let mail = &smtp.await_received(2)[0];
    assert!(
        mail.contains("RCPT TO:<ops@example.com>")
            && header(mail, "subject").unwrap().starts_with("[test] <!channel> failed")
    );
}

#[test]
fn a_dead_receiver_delays_no_job_and_an_alert_survives_its_sender() {
    let server = Mock::http(|_, count| if count == 0 { "hang" } else { "200 OK" }.into());
    let jobs = manual("slow", "sleep 120", "timeout = '100ms'")
        + &job("a", "@every 1s", "./work.sh 0", "alerts = false");
    let rig = Rig::embedded(&format!(
        "max_concurrent = 1\n[[alert]]\nwebhook = '{}'\n{jobs}",
        server.url()
    ));
    let (mut sender, _) = (rig.node("sender"), rig.ok("trigger slow"));
    server.await_received(1);
    rig.await_more("a", 2);
    sender.kill();
    let _other = rig.node("other");
    let [first, second] = &payloads(&server, 3)[..] else { panic!("{:?}", server.received()) };
    assert!(first == second && first["event"] == "timed_out");
}

#[test]
fn mailto_gets_what_a_crontab_line_prints() {
    let smtp = Mock::smtp();
    let rig = Rig::embedded(&format!(
        "[[alert]]\nsmtp = 'smtp://127.0.0.1:{}'\nfrom = 'cron@example.com'\n",
        smtp.port
    ));
    rig.write("crontab", "MAILTO=root, dev@example.org\n@reboot echo loud\n@reboot true\n@reboot -n echo calm\nMAILTO=\"\"\n@reboot echo muted\n");
    let node = rig.node_with("0", &["-c", "solocron.toml", "--crontab", "crontab"]);
    until("all four", || {
        node.log()
            .lines()
            .filter(|line| line.contains("-reboot-") && line.contains("succeeded"))
            .count()
            == 4
    });
    let loud = smtp.await_received(1).remove(0);
    rig.ok("trigger @alerts/smtp --wait");
    let mails = smtp.received();
    assert!(mails.len() == 2 && loud.contains("\n\nloud\n"), "{mails:?}");
    assert!(mails[1].contains("RCPT TO:<cron@example.com>") && mails[1].contains("this is a test"));
    assert!(
        mails[0].contains("RCPT TO:<root@example.com>")
            && mails[0].contains("RCPT TO:<dev@example.org>")
    );
}

#[test]
fn pings_mark_the_start_and_the_outcome() {
    let server = Mock::http(|_, _| "200 OK".into());
    let rig =
        Rig::embedded(&manual("a", "test -e mended", &format!("ping = '{}/check'", server.url())));
    let _node = rig.node("0");
    rig.run("trigger a --wait");
    server.await_received(2);
    rig.write("mended", "");
    rig.ok("trigger a --wait");
    let received = server.await_received(4);
    let paths: Vec<_> =
        received.iter().map(|request| request.split([' ', '?']).nth(1).unwrap()).collect();
    assert_eq!(paths, ["/check/start", "/check/fail", "/check/start", "/check"]);
}

#[test]
fn the_test_of_a_broken_channel_fails_at_once() {
    let server = Mock::http(|_, _| "500 Broken".into());
    let rig = Rig::embedded(&format!("[[alert]]\nwebhook = '{}'\n", server.url()));
    let _node = rig.node("0");
    let ran = rig.run("trigger @alerts/webhook --wait");
    assert!(ran.code == 1 && ran.out.contains("HTTP 500"), "{ran:?}");
    assert_eq!(server.received().len(), 1);
}
