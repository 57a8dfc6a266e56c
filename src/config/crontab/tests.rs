use super::*;

fn read(text: &str, has_user: bool) -> Crontab {
    let mut crontab = Crontab::default();
    let source = Source::new(Path::new("tab"), &format!("CRON_TZ=UTC\n{text}"));
    crontab.read_source(&source, has_user, None);
    crontab
}

/// One setting of each job, with a list's items joined.
fn all(text: &str, name: &str) -> Vec<String> {
    let text_of = |(_, job): &(_, Job)| {
        let items = job.settings.get(name).map_or(&[][..], Setting::items);
        items.iter().map(|item| item.scalar().unwrap()).collect::<Vec<_>>().join(" + ")
    };
    let crontab = read(text, false);
    assert!(crontab.problems.is_empty(), "{}", ConfigError(crontab.problems));
    crontab.jobs.iter().map(text_of).collect()
}

#[test]
fn a_line_splits_as_cron_splits_it() {
    for (line, schedule, command, stdin) in [
        (" 5\t4 * * sun  a  b ", "5 4 * * sun", "a  b", ""),
        ("@daily a # not a comment", "@daily", "a # not a comment", ""),
        ("@every 90s a", "@every 90s", "a", ""),
        ("@every 1h 30m a", "@every 1h 30m", "a", ""),
        ("@every 2 hours a b", "@every 2 hours", "a b", ""),
        ("* * * * * date +\\%F", "* * * * *", "date +%F", ""),
        ("* * * * * cat%a%b\\%", "* * * * *", "cat", "a\nb%\n"),
        ("* * * * * A=1 a", "* * * * *", "A=1 a", ""),
        ("*/2 * * * * * * a", "*/2 * * * * * *", "a", ""),
        ("0 0 1 1 * 2099 a", "0 0 0 1 1 * 2099", "a", ""),
        ("-0 0 * * * -n a", "0 0 * * *", "a", ""),
    ] {
        let found = ["schedule", "command", "stdin"].map(|name| all(line, name).remove(0));
        assert_eq!(found, [schedule, command, stdin]);
    }
}

#[test]
fn a_name_outlasts_other_lines_and_its_own_schedule() {
    let alone = all("0 1 * * * cd /srv && nice php artisan report --key=hunter2", "name").remove(0);
    let among = "@hourly b\nA=1\n5 5 * * 1 cd /srv && nice php artisan report --key=hunter2";
    assert_eq!(all(among, "name")[1], alone);
    assert!(alone.starts_with("artisan-") && !alone.contains("hunter2"), "{alone}");
    assert_eq!(all("# solocron-name: report\n@daily a", "name"), ["report"]);
}

#[test]
fn lines_that_differ_only_in_their_schedule_are_one_job() {
    assert_eq!(
        all("0 1 * * * a\n0 2 * * * b\n0 3 * * * a", "schedule"),
        ["0 1 * * * + 0 3 * * *", "0 2 * * *"]
    );
}

#[test]
fn a_variable_holds_for_the_lines_below_it() {
    let text = "@daily a\nCRON_TZ = 'Asia/Tokyo'\nSHELL=/bin/bash\n@daily b";
    assert_eq!(all(text, "timezone"), ["UTC", "Asia/Tokyo"]);
    assert_eq!(all(text, "shell"), ["", "/bin/bash"]);
}

#[test]
fn a_random_minute_is_the_same_on_every_node() {
    let [first, second] = [(); 2].map(|()| all("10~20 * * * * a", "schedule").remove(0));
    assert!(first == second && (10..=20).contains(&first[..2].parse().unwrap()), "{first}");
}

#[test]
fn a_bad_line_is_named_with_its_fix() {
    for (line, has_user, hint) in [
        ("export A=1", false, "leave out `export`"),
        ("* * * * *", false, "too short"),
        ("* * * * * root", true, "a schedule, a user and a command"),
        ("0 0 12 * * 1 a", false, "seven fields"),
        ("0 0 2 * * Monday a", false, "seven fields"),
        ("0 0 * * 1 - 5 a", false, "cannot hold spaces"),
    ] {
        let error = ConfigError(read(line, has_user).problems).to_string();
        assert!(error.starts_with("tab:2:1: ") && error.contains(hint), "{error}");
    }
}

#[test]
fn namesakes_keep_their_names_when_another_is_put_first() {
    let two = "DB=a\n0 0 * * * dump\nDB=b\n0 1 * * * dump";
    let (before, after) = (all(two, "name"), all(&format!("DB=c\n0 5 * * * dump\n{two}"), "name"));
    assert!(before == after[1..] && before[0] != before[1] && !before.contains(&after[0]));
}

#[test]
fn a_spool_names_its_user_wherever_it_is_mounted() {
    let folder = tempfile::tempdir().unwrap();
    let spool = folder.path().join("var/spool/cron/crontabs");
    std::fs::create_dir_all(&spool).unwrap();
    for name in ["nobody", "#nobody#", "nobody.disabled"] {
        std::fs::write(spool.join(name), "CRON_TZ=UTC\n@daily a").unwrap();
    }
    let mut crontab = Crontab::default();
    crontab.read(&spool, false).unwrap();
    let [(_, job)] = &crontab.jobs[..] else { panic!("leftovers were read") };
    assert_eq!(job.settings.get("user").unwrap().text().unwrap(), "nobody");
}
