use super::*;
use serde::Deserialize;

fn schedule(expression: &str, zone: &str) -> Schedule {
    Schedule::new(&[expression], find_zone(zone).unwrap(), vec![]).unwrap()
}

fn time(text: &str) -> Time {
    text.parse::<jiff::Timestamp>().unwrap().into()
}

fn upcoming(schedule: &Schedule, after: &str, count: usize) -> Vec<String> {
    schedule.ticks_after(time(after)).take(count).map(|tick| tick.to_string()).collect()
}

fn error(expression: &str) -> String {
    Schedule::new(&[expression], TimeZone::UTC, vec![]).err().expect(expression)
}

#[test]
fn agrees_with_debian_cron_on_every_vector() {
    #[derive(Deserialize)]
    struct Vector {
        schedule: String,
        kind: String,
        timezone: Option<String>,
        after: Option<String>,
        next: Option<Vec<String>>,
    }
    let lines = include_str!("../../tests/data/vectors.jsonl").lines();
    let vectors: Vec<Vector> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(vectors.len(), 400);
    for vector in vectors {
        if let (Some(zone), Some(after), Some(next)) = (vector.timezone, vector.after, vector.next)
        {
            let found = upcoming(&schedule(&vector.schedule, &zone), &after, next.len());
            assert_eq!(found, next, "{} in {zone}", vector.schedule);
        } else if vector.kind != "lenient" {
            assert!(!error(&vector.schedule).is_empty());
        }
    }
}

#[test]
fn settlement_days_fall_where_expected() {
    for (expression, dates) in [
        ("0 0 L * *", ["2027-01-31", "2027-02-28", "2027-03-31"]),
        ("0 0 LW * *", ["2027-01-29", "2027-02-26", "2027-03-31"]),
        ("0 0 * * 5L", ["2027-01-29", "2027-02-26", "2027-03-26"]),
        ("0 0 * * friL", ["2027-01-29", "2027-02-26", "2027-03-26"]),
        ("0 0 * * 5#2", ["2027-01-08", "2027-02-12", "2027-03-12"]),
        ("0 0 * * 7#1", ["2027-01-03", "2027-02-07", "2027-03-07"]),
        ("0 0 15W * *", ["2027-01-15", "2027-02-15", "2027-03-15"]),
        ("0 0 L,15W * *", ["2027-01-15", "2027-01-31", "2027-02-15"]),
        ("0 0 15,LW * *", ["2027-01-15", "2027-01-29", "2027-02-15"]),
        ("0 0 * * fri-sun", ["2027-01-02", "2027-01-03", "2027-01-08"]),
        ("0 0 * * sun-tue", ["2027-01-03", "2027-01-04", "2027-01-05"]),
        ("0 0 * * sun-sun", ["2027-01-03", "2027-01-10", "2027-01-17"]),
        ("0 0 ? * mon", ["2027-01-04", "2027-01-11", "2027-01-18"]),
        ("0 0 4,* * mon", ["2027-01-02", "2027-01-03", "2027-01-04"]),
    ] {
        let found = upcoming(&schedule(expression, "UTC"), "2027-01-01T12:00:00Z", 3);
        assert_eq!(found, dates.map(|date| format!("{date}T00:00:00Z")), "{expression}");
    }
}

#[test]
fn errors_name_the_field_and_the_fix() {
    for (expression, hint) in [
        ("0 22-2 * * *", "write `22-23,0-2`"),
        ("0 0 30 2 *", "can never fire"),
        ("10~20 * * * *", "cronie"),
        ("61 * * * *", "not a valid minute"),
        ("0 0 * * funday", "not a valid day of week"),
        ("0 0 * *", "found 4 fields"),
        ("@every 90", "needs a unit"),
        ("@every 500ms", "whole number of seconds"),
        ("@dayly", "@daily"),
    ] {
        assert!(error(expression).contains(hint), "{expression}: {}", error(expression));
    }
    assert!(find_zone("Europe/Berln").unwrap_err().contains("`Europe/Berlin`"));
    assert!(find_zone("new york").unwrap_err().contains("`America/New_York`"));
}

#[test]
fn several_schedules_and_holidays_survive_their_text_form() {
    let holiday = "2027-01-04".parse().unwrap();
    let zone = find_zone("asia/tokyo").unwrap();
    let built = Schedule::new(&["0 8 * * 1-5", "0  8 * * 1,6"], zone, vec![holiday]).unwrap();
    let expected = ["2027-01-01T23:00:00Z", "2027-01-04T23:00:00Z", "2027-01-05T23:00:00Z"];
    assert_eq!(upcoming(&built, "2027-01-01T00:00:00Z", 3), expected);
    let reread = Schedule::from_text(built.text()).unwrap();
    assert_eq!(upcoming(&reread, "2027-01-01T00:00:00Z", 3), expected);
    assert_eq!(reread.fingerprint(), built.fingerprint());
}

#[test]
fn a_year_of_seconds_is_counted_exactly() {
    let (from, to) = (time("2026-01-01T00:00:00Z"), time("2027-01-01T00:00:00Z"));
    for expression in ["* * * * * *", "@every 1s"] {
        let every_second = schedule(expression, "Europe/Berlin");
        assert_eq!(every_second.count(from, to), 365 * 86_400);
        assert_eq!(every_second.last_between(from, to), Some(to));
    }
}

/// A field as text, with the values that it stands for.
fn random_field(random: &mut fastrand::Rng, least: i8, most: i8) -> (String, Vec<i8>) {
    let (a, b) = (random.i8(least..=most), random.i8(least..=most));
    let (low, high, step) = (a.min(b), a.max(b), random.usize(1..=7));
    match random.u8(..6) {
        0 | 1 => ("*".into(), (least..=most).collect()),
        2 => (format!("*/{step}"), (least..=most).step_by(step).collect()),
        3 => (format!("{a},{b}"), vec![a, b]),
        4 => (format!("{low}-{high}"), (low..=high).collect()),
        _ => (format!("{low}-{high}/{step}"), (low..=high).step_by(step).collect()),
    }
}

#[test]
fn search_count_and_bisection_equal_a_scan_of_every_minute() {
    const MINUTE: Duration = Duration::from_secs(60);
    let zones = [
        "America/New_York",
        "Australia/Lord_Howe",
        "America/Santiago",
        "Africa/Cairo",
        "Europe/Lisbon",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut ticks_checked = 0;
    for _ in 0..400 {
        let [minute, hour, day, weekday] = [(0, 59), (0, random.i8(3..=23)), (1, 31), (0, 6)]
            .map(|(least, most)| random_field(&mut random, least, most));
        // A starred hour covers the whole day, whatever range its explicit values came from.
        let hour = match hour.0.strip_prefix('*') {
            Some(step) => {
                let step = step.trim_start_matches('/').parse().unwrap_or(1);
                (hour.0.clone(), (0..=23).step_by(step).collect())
            }
            None => hour,
        };
        let expression = format!("{} {} {} * {}", minute.0, hour.0, day.0, weekday.0);
        let zone = find_zone(random.choice(zones).unwrap()).unwrap();
        let year =
            time(&format!("{}-{:02}-01T00:00:00Z", random.u16(2027..2035), random.u8(1..=12)));
        let transition = Time::from_second(zone::next_transition(&zone, year.second()).unwrap());
        let (after, through) = (transition - MINUTE * 2_000, transition + MINUTE * 2_000);
        let holiday = zone.to_datetime((after + MINUTE * random.u32(..12_000)).timestamp()).date();

        let matches = |civil: jiff::civil::DateTime| {
            let on_day = day.1.contains(&civil.day());
            let on_weekday = weekday.1.contains(&civil.weekday().to_sunday_zero_offset());
            let both = day.0.starts_with('*') || weekday.0.starts_with('*');
            minute.1.contains(&civil.minute())
                && hour.1.contains(&civil.hour())
                && if both { on_day && on_weekday } else { on_day || on_weekday }
        };
        let wild = minute.0.starts_with('*') || hour.0.starts_with('*');
        let mut furthest = zone.to_datetime(after.timestamp());
        let mut scanned = Vec::new();
        for instant in (1..=4_000).map(|minutes| after + MINUTE * minutes) {
            let civil = zone.to_datetime(instant.timestamp());
            let mut fires = wild && matches(civil);
            while furthest < civil {
                furthest += MINUTE;
                fires |= !wild && matches(furthest);
            }
            if fires && civil.date() != holiday {
                scanned.push(instant);
            }
        }

        let schedule = Schedule::new(&[&expression], zone, vec![holiday]).unwrap();
        let found: Vec<Time> = schedule.ticks_after(after).take_while(|&t| t <= through).collect();
        assert_eq!(found, scanned, "{}", schedule.text());
        assert_eq!(schedule.count(after, through), scanned.len() as u64, "{}", schedule.text());
        assert_eq!(schedule.last_between(after, through), scanned.last().copied());
        ticks_checked += scanned.len();
    }
    assert!(ticks_checked > 10_000);
}
