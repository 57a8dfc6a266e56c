use super::*;
use crate::model::{Action, CatchUp, JobDef, Overlap};

const JOB: &str = "[[job]]\nname = 'a'\nschedule = '@daily'\ncommand = 'true'\n";

fn only_job(text: &str) -> Arc<JobDef> {
    Config::from_toml(text).unwrap().setup().unwrap().workload.jobs.remove(0)
}

fn error(text: &str) -> String {
    Config::from_toml(text).and_then(|config| config.setup().map(drop)).unwrap_err().to_string()
}

#[test]
fn the_schema_and_the_manual_have_every_key() {
    let schema: serde_json::Value =
        serde_json::from_str(include_str!("../../config/solocron.schema.json")).unwrap();
    let manual = include_str!("../../docs/settings.md");
    for (table, keys) in [
        (&schema, TOP_KEYS),
        (&schema["definitions"]["job"], JOB_KEYS),
        (&schema["definitions"]["http"], action::HTTP_KEYS),
        (&schema["definitions"]["alert"], alerts::ALERT_KEYS),
    ] {
        let mut keys = keys.to_vec();
        keys.sort();
        assert_eq!(table["properties"].as_object().unwrap().keys().collect::<Vec<_>>(), keys);
        for key in keys {
            assert!(["`", "]"].iter().any(|end| manual.contains(&format!("{key}{end}"))), "{key}");
        }
    }
}

#[test]
fn defaults_are_those_of_the_manual() {
    let (seconds, policy) = (Duration::from_secs, only_job(JOB).policy.clone());
    assert_eq!(
        [policy.lease, policy.min_remaining, policy.backoff, policy.catch_up_window],
        [30, 15, 10, 3_600].map(seconds)
    );
    assert_eq!((policy.timeout, policy.retries), (Some(seconds(86_400)), 0));
    assert_eq!((policy.overlap, policy.catch_up), (Overlap::Skip, CatchUp::Latest));
    let all = only_job(&format!("defaults.catch_up = 'all'\n{JOB}")).policy.clone();
    assert_eq!((all.overlap, all.catch_up_window), (Overlap::Queue, seconds(7 * 86_400)));
}

#[test]
fn a_list_reads_the_same_however_it_was_saved_and_typed() {
    let typed = "\u{feff}[[Job]]\r\n\tName = ' a '\r\nSCHEDULE = ' @Daily '\r\nCommand = '''x\r\ny'''\r\nCatch-Up = 'ALL'\r\nretries = '2'";
    let job = only_job(typed);
    let Action::Command(command) = &job.action else { panic!() };
    assert_eq!((&*job.name, &*command.argv[2]), ("a", "x\ny"));
    assert_eq!((job.policy.catch_up, job.policy.retries), (CatchUp::All, 2));
}

#[test]
fn a_mistake_is_named_with_its_place_and_its_fix() {
    for (more, place, hint) in [
        ("retrys = 1", "5:1", "did you mean `retries`?"),
        ("lease = 30", "5:9", "needs a unit"),
        ("lease = '10ms'", "5:9", "the shortest lease is 1s"),
        ("min_remaining = '29s'", "5:17", "use at most 24s"),
        ("timezone = 'Europe/Berln'", "5:12", "did you mean `Europe/Berlin`?"),
        ("overlap = 'queu'", "5:11", "did you mean `queue`?"),
        ("idempotency_key = 'fixed'", "5:19", "{tick}"),
        ("store = 'sqlite:x'", "5:1", "belongs at the top"),
        ("env.A = '${SOLOCRON_UNSET}'", "5:9", "SOLOCRON_UNSET is not set"),
        ("user = “root”", "5:8", "curly quotes"),
        (JOB, "6:8", "already a job `a`, at job list:1:1"),
        ("[[job]]\nname = 'b'\nafter = 'aa'\ncommand = 'x'", "7:9", "did you mean `a`?"),
        ("[[job]]\nname = 'b'\nafter = ['a', 'b']\ncommand = 'x'", "7:9", "b → b"),
        ("[[job]]\nname = 'b'\nschedule = '0 0 30 2 *'\ncommand = 'x'", "7:12", "never fire"),
    ] {
        let error = error(&format!("{JOB}{more}"));
        assert!(
            error.starts_with(&format!("job list:{place}: ")) && error.contains(hint),
            "{error}"
        );
    }
}

#[test]
fn no_error_shows_a_secret() {
    for text in [
        "store = 'redis://:hunter2@host",
        "store = redis://:hunter2@host",
        "store = 'redis://:hunter2@host:port'",
        "token = 'hunter2'",
        "[[alert]]\nwebhook = 'hooks.example.com/hunter2'",
        "[[alert]]\nsmtp = 'me:hunter2@host'\nfrom = 'a@example.com'",
        "[[job]]\nname = 'a'\nschedule = '@daily'\nhttp = { url = 'http://x', headers.key = \"hunter2\\nb\" }",
    ] {
        assert!(!error(text).contains("hunter2"), "{text}");
    }
}

#[test]
fn input_past_a_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(source::LARGEST_FILE + 1).unwrap();
    assert!(Config::load(file.path()).err().unwrap().to_string().contains("limit of 64 MiB"));
    assert!(error(&format!("labels = {}", "[".repeat(100_000))).starts_with("job list:1:"));
}

#[test]
fn the_files_of_a_folder_share_defaults_and_names() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("jobs.TOML", JOB);
    write("settings.toml", "defaults.retries = 4");
    write("notes.txt", "not TOML");
    let setup = || Config::load(folder.path()).unwrap().setup();
    assert_eq!(setup().unwrap().workload.jobs[0].policy.retries, 4);
    write("more.toml", JOB);
    assert!(setup().err().unwrap().to_string().contains("already a job `a`"));
}
