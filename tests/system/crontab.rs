//! Running crontabs, and their imports.

use crate::rig::{Node, Rig};
use crate::support::until;
use std::process::Command;

/// Writes down all that a job can see of how it was started.
const SPY: &str = r#"#!/bin/sh
exec > "$OUT/$(id -un)-$#.part"
printf '[%s]\n' "$@"; cat; id; pwd
env | grep -vE '^(SOLOCRON_(TICK|DATE|IDEMPOTENCY_KEY|FENCING_TOKEN)|_|OLDPWD)=' | sort
mv "$OUT/$(id -un)-$#.part" "$OUT/$(id -un)-$#""#;

#[test]
fn a_crontab_and_its_import_start_jobs_alike() {
    let rig = Rig::embedded("");
    let id = |arguments: &[&str]| {
        String::from_utf8(Command::new("id").args(arguments).output().unwrap().stdout).unwrap()
    };
    let me = id(&["-un"]).trim().to_owned();
    // Only root can be somebody else.
    let other = if me == "root" { "nobody" } else { &me };
    let at = rig.folder.path().display();
    rig.write("spy", SPY);
    std::fs::set_permissions(rig.path("spy"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    rig.write(
        "cron.d/app",
        &format!(
            "\u{feff}# Why this runs\r\nCRON_TZ=Europe/Berlin\r\nOUT = {at}\r\nGREETING = \" grüß ${{HOME}} \"\r\n\
             * * * * * * *\t{me} {at}/spy 'a  b' 100\\% \"$GREETING\"%line 1%50\\% of line 2\r\n\
             SHELL=/bin/bash\r\n@reboot {other} {at}/spy ${{BASH_VERSION:+bash}}"
        ),
    );
    let imported = rig.ok("import cron.d/app").out;
    assert!(
        imported.contains("# Why this runs\n[[job]]")
            && imported.contains("timezone = \"Europe/Berlin\""),
        "{imported}"
    );
    rig.write("imported.toml", &imported);
    let names = |line| {
        rig.json(line).as_array().unwrap().iter().map(|job| job["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(names("check -c imported.toml"), names("check --crontab cron.d"));

    let files = [format!("{me}-3"), format!("{other}-1")];
    let [direct, through_import] =
        [["--crontab", "cron.d", "sqlite:a.db"], ["-c", "imported.toml", "sqlite:b.db"]].map(
            |[flag, path, store]| {
                let mut node = rig.spawn(
                    "node",
                    rig.command(&["run", "--node", "n", flag, path, "--store", store])
                        .env("FROM_CONTAINER", "yes"),
                );
                until("both jobs", || files.iter().all(|file| rig.path(file).exists()));
                node.stop();
                files
                    .clone()
                    .map(|file| (rig.read(&file), std::fs::remove_file(rig.path(&file)).unwrap()).0)
            },
        );
    assert_eq!(direct, through_import);
    assert!(
        direct[0].starts_with("[a  b]\n[100%]\n[ grüß ${HOME} ]\nline 1\n50% of line 2\nuid="),
        "{}",
        direct[0]
    );
    assert!(
        direct[0].contains("\nSHELL=/bin/sh\n") && direct[0].contains("\nFROM_CONTAINER=yes\n")
    );
    assert!(
        direct[1].starts_with(&format!("[bash]\n{}", id(&[other])))
            && direct[1].contains(&format!("\nLOGNAME={other}\n")),
        "{}",
        direct[1]
    );
}

#[test]
fn a_node_refuses_to_start_for_a_user_that_it_cannot_be_but_import_does_not_mind() {
    let rig = Rig::embedded("");
    rig.write("tab", "MAILTO=ops\n* * * * * no-such-user true\n");
    assert!(rig.ok("import tab --system").out.contains("user = \"no-such-user\""));
    assert!(rig.ok("check --crontab tab --system").err.contains("tab:1:1: no mail is sent"));
    let ran = rig.run("run --crontab tab --system --store sqlite:a.db");
    assert!(ran.code == 2 && ran.err.contains("the user `no-such-user` does not exist"), "{ran:?}");
}

#[test]
fn schedules_are_in_the_hosts_zone() {
    let rig = Rig::embedded("");
    rig.write("tab", "0 9 * * * true\n");
    let checked = crate::rig::Ran::from(
        rig.command(&["check", "--crontab", "tab", "--json"])
            .env("TZ", "Asia/Tokyo")
            .output()
            .unwrap(),
    );
    assert!(
        checked.out.contains("Asia/Tokyo") && checked.out.contains("T00:00:00Z"),
        "{checked:?}"
    );
}

#[test]
fn reboot_runs_once_for_each_node_and_boot_and_node_scope_on_each_tick() {
    let each = crate::rig::job(
        "each",
        "@every 1s",
        "echo $SOLOCRON_IDEMPOTENCY_KEY >> keys",
        "scope = 'node'",
    );
    let rig = Rig::embedded(
        &(each + &crate::rig::job("boot", "@reboot", "echo $SOLOCRON_NODE >> booted", "")),
    );
    let mut nodes = [rig.node("a"), rig.node("b")];
    rig.await_outcomes("boot", 2);
    nodes.iter_mut().for_each(Node::stop);
    rig.write("keys", "");
    let _nodes = [rig.node_with("a", &[]), rig.node_with("b", &[])];
    until("one tick on both", || {
        rig.read("keys")
            .lines()
            .any(|key| key.contains(":a:") && rig.read("keys").contains(&key.replace(":a:", ":b:")))
    });
    assert_eq!(rig.read("booted").lines().count(), 2);
    assert_eq!(rig.history("boot --node a").len(), 1);
}
