//! Exact stories on simulated time. Numbers are seconds from the beginning, which is a midnight.

use super::store::Weather;
use super::{SimulatedNode, Step, World, simulate};
use crate::model::key;
use crate::plan::operate;
use std::sync::Arc;

/// A job `a` with a 3 s lease, whose command takes `seconds` and fails at `failure_rate`.
pub fn job(schedule: &str, seconds: f64, failure_rate: f64, settings: &str) -> String {
    format!(
        "[[job]]\nname = 'a'\nschedule = '{schedule}'\ncommand = '{seconds} {seconds} {failure_rate}'\nlease = '3s'\n{settings}\n"
    )
}

pub fn quick(schedule: &str, settings: &str) -> String {
    job(schedule, 0.01, 0.0, settings)
}

pub fn three(world: &Arc<World>, job_list: &str) -> Vec<SimulatedNode> {
    (0..3).map(|index| world.start(&index.to_string(), job_list)).collect()
}

pub fn holder<'a>(world: &World, nodes: &'a [SimulatedNode]) -> &'a SimulatedNode {
    &nodes[world.events("a", Step::Start).last().unwrap().node.parse::<usize>().unwrap()]
}

/// Seconds from the beginning to each start of `a`.
pub fn start_times(world: &World) -> Vec<f64> {
    world
        .events("a", Step::Start)
        .iter()
        .map(|event| (event.at - super::BEGINNING.0) as f64 / 1e6)
        .collect()
}

pub fn story(tell: impl AsyncFn(Arc<World>)) {
    (0..5).for_each(|seed| simulate(seed, &tell));
}

#[test]
fn overlapping_ticks_are_skipped_queued_or_replace() {
    for (overlap, expected) in [
        ("skip", &["succeeded 10", "skipped 20-30", "succeeded 40", "skipped 50-60"][..]),
        ("queue", &["succeeded 10", "succeeded 20"]),
        (
            "replace",
            &["cancelled 10", "cancelled 20", "cancelled 30", "cancelled 40", "cancelled 50"],
        ),
    ] {
        story(async |world| {
            three(
                &world,
                &job("@every 10s", 25.0, 0.0, &format!("overlap = '{overlap}'\nkill_after = '1s'")),
            );
            world.at(69.0).await;
            assert_eq!(world.outcomes("a"), expected);
        });
    }
}

#[test]
fn downtime_is_caught_up_as_the_job_says() {
    for (settings, expected) in [
        ("", &["succeeded 100", "missed 200-400", "succeeded 500"][..]),
        ("catch_up = 'none'", &["succeeded 100", "missed 200-500"]),
        ("catch_up_window = '70s'", &["succeeded 100", "missed 200-500"]),
        (
            "catch_up = 'all'\ncatch_up_window = '5m'",
            &["succeeded 100", "missed 200", "succeeded 300", "succeeded 400", "succeeded 500"],
        ),
    ] {
        story(async |world| {
            let first = world.start("0", &quick("@every 100s", settings));
            world.at(150.0).await;
            first.machine.crash();
            world.at(580.0).await;
            world.start("1", &quick("@every 100s", settings));
            world.at(590.0).await;
            assert_eq!(world.outcomes("a"), expected);
        });
    }
}

#[test]
fn a_restart_across_a_tick_runs_it_late_under_its_own_time() {
    story(async |world| {
        let nodes = three(&world, &quick("* * * * *", "catch_up = 'none'"));
        world.at(59.9).await;
        nodes.iter().for_each(|node| node.control.drain());
        world.at(61.0).await;
        three(&world, &quick("* * * * *", "catch_up = 'none'"));
        world.at(63.0).await;
        assert_eq!(world.outcomes("a"), ["succeeded 60"]);
    });
}

#[test]
fn a_year_of_missed_seconds_is_one_entry_and_a_few_requests() {
    story(async |world| {
        let first = world.start("0", &quick("* * * * * *", ""));
        world.at(1.5).await;
        first.machine.crash();
        world.at(31_536_000.1).await;
        let before = world.store.lock().unwrap().requests;
        world.start("1", &quick("* * * * * *", ""));
        world.at(31_536_000.9).await;
        assert_eq!(world.outcomes("a"), ["succeeded 1", "missed 2-31535999", "succeeded 31536000"]);
        assert!(world.store.lock().unwrap().requests < before + 30);
    });
}

#[test]
fn a_crashed_holder_is_recorded_and_an_idempotent_tick_taken_over_within_a_lease_and_a_second() {
    for (settings, expected) in
        [("", &["interrupted 60"][..]), ("idempotent = true", &["interrupted 60", "succeeded 60"])]
    {
        story(async |world| {
            let nodes = three(&world, &job("* * * * *", 20.0, 0.0, settings));
            world.at(70.0).await;
            holder(&world, &nodes).machine.crash();
            world.at(74.0).await;
            assert_eq!((world.outcomes("a").len(), world.started("a").len()), (1, expected.len()));
            world.at(110.0).await;
            assert_eq!(world.outcomes("a"), expected);
        });
    }
}

#[test]
fn a_holder_that_was_cut_off_corrects_its_entry() {
    story(async |world| {
        let nodes = three(&world, &job("* * * * *", 1.0, 0.0, ""));
        world.at(60.5).await;
        holder(&world, &nodes).link.set(Weather::CUT);
        world.at(70.0).await;
        assert_eq!(world.outcomes("a"), ["interrupted 60"]);
        holder(&world, &nodes).link.set(Weather::default());
        world.at(75.0).await;
        assert_eq!(world.outcomes("a"), ["succeeded 60"]);
    });
}

#[test]
fn a_claim_that_was_never_answered_is_given_back_even_after_its_lease_expired() {
    story(async |world| {
        let first = world.start("0", &quick("* * * * *", ""));
        world.at(59.9).await;
        // Its clock drifts, and a claim that came early would be void.
        first.link.set(Weather { request_delay: 0.2, reply_delay: 1e6, ..Weather::default() });
        world.at(60.25).await;
        first.link.set(Weather::CUT);
        world.start("1", &quick("* * * * *", ""));
        world.at(70.0).await;
        assert_eq!(
            (world.outcomes("a"), world.started("a")),
            (vec!["interrupted 60".to_owned()], vec![])
        );
        first.link.set(Weather::default());
        world.at(75.0).await;
        assert_eq!(
            (world.outcomes("a"), world.started("a")),
            (vec!["succeeded 60".to_owned()], vec![60])
        );
    });
}

#[test]
fn retries_back_off_and_go_on_without_the_node_that_failed() {
    story(async |world| {
        let nodes = three(&world, &job("*/5 * * * *", 0.0, 1.0, "retries = 3\nbackoff = '10s'"));
        world.at(305.0).await;
        holder(&world, &nodes).machine.crash();
        world.at(590.0).await;
        assert_eq!(world.outcomes("a"), ["failed 300"; 4]);
        let times = start_times(&world);
        for (pair, wait) in times.windows(2).zip([10.0, 20.0, 40.0]) {
            assert!((wait..wait * 1.25 + 0.2).contains(&(pair[1] - pair[0])), "{times:?}");
        }
    });
}

#[test]
fn a_waiting_retry_holds_later_ticks_back_only_in_a_queue_and_never_a_trigger() {
    for (overlap, expected) in [("skip", vec![10, 20, 25, 30]), ("queue", vec![10, 25])] {
        story(async |world| {
            three(
                &world,
                &job(
                    "@every 10s",
                    0.0,
                    1.0,
                    &format!("retries = 1\nbackoff = '60s'\noverlap = '{overlap}'"),
                ),
            );
            world.at(25.0).await;
            world.operate("a", |draft, now| _ = operate::trigger(draft, "me", now)).await;
            world.at(35.0).await;
            assert_eq!(world.started("a"), expected);
        });
    }
}

#[test]
fn a_queue_is_bounded() {
    simulate(0, async |world| {
        world.start("0", &job("@every 1s", 1_100.5, 0.0, "overlap = 'queue'"));
        world.at(1_102.0).await;
        assert_eq!(
            (world.outcomes("a"), world.started("a")),
            (vec!["succeeded 1".to_owned(), "skipped 1002-1101".into()], vec![1, 2])
        );
    });
}

#[test]
fn a_long_pause_is_one_entry_or_a_backlog() {
    for (catch_up, entries) in [("latest", 3), ("all", 152)] {
        story(async |world| {
            three(&world, &quick("@every 1s", &format!("catch_up = '{catch_up}'\nhistory = 200")));
            world.at(1.5).await;
            world.operate("a", |draft, now| operate::pause(draft, "me", None, false, now)).await;
            world.at(151.5).await;
            assert_eq!(world.started("a"), [1]);
            world.operate("a", |draft, _| draft.record.paused = None).await;
            world.at(161.5).await;
            assert_eq!(world.outcomes("a").len(), entries + 9);
            assert_eq!(
                world.outcomes("a")[1],
                if catch_up == "all" { "succeeded 2" } else { "skipped 2-151" }
            );
        });
    }
}

#[test]
fn a_moved_schedule_does_not_fire_for_the_past() {
    story(async |world| {
        let old = world.start("0", &quick("1 * * * *", "catch_up = 'all'"));
        world.at(300.0).await;
        old.control.drain();
        world.start("1", &quick("3 * * * *", "catch_up = 'all'"));
        world.at(3_900.0).await;
        assert_eq!(world.outcomes("a"), ["succeeded 60", "succeeded 3780"]);
    });
}

#[test]
fn in_a_rolling_deploy_and_its_rollback_one_schedule_is_in_force() {
    story(async |world| {
        let (old, new) = (quick("0/10 * * * * *", ""), quick("5/10 * * * * *", ""));
        let (first, _second) = (world.start("old", &old), world.start("old", &old));
        world.at(22.0).await;
        let canary = world.start("new", &new);
        // An old pod that restarts does not bring its version back.
        world.at(31.0).await;
        first.machine.crash();
        world.start("old", &old);
        world.at(46.0).await;
        canary.control.drain();
        world.at(62.0).await;
        let canary = world.start("new", &new);
        // Its tick at 75 comes before anyone can know that it is dead.
        world.at(74.0).await;
        canary.machine.crash();
        world.at(92.0).await;
        let starts = world.events("a", Step::Start);
        let ran: Vec<_> =
            world.started("a").into_iter().zip(starts.iter().map(|event| &*event.node)).collect();
        let expected = [
            (10, "old"),
            (20, "old"),
            (25, "new"),
            (35, "new"),
            (45, "new"),
            (50, "old"),
            (60, "old"),
            (65, "new"),
            (75, "old"),
            (80, "old"),
            (90, "old"),
        ];
        assert_eq!(ran, expected);
    });
}

#[test]
fn ten_nodes_that_start_together_fifty_times_run_each_tick_once() {
    simulate(0, async |world| {
        for round in 1..=50 {
            let nodes: Vec<_> = (0..10)
                .map(|_| world.start("n", &quick("@every 1s", "catch_up = 'all'\nhistory = 200")))
                .collect();
            world.at(f64::from(round) * 2.0 + 0.5).await;
            nodes.iter().for_each(|node| node.control.drain());
        }
        assert_eq!(world.started("a"), (1..=100).collect::<Vec<_>>());
    });
}

#[test]
fn a_reload_keeps_the_running_attempt_and_loses_no_tick() {
    story(async |world| {
        let list = job("@every 10s", 4.0, 0.0, "");
        let node = world.start("0", &list);
        world.at(12.0).await;
        node.control.reload(
            world.workload(&format!("{list}{}", quick("@every 3s", "").replace("'a'", "'b'"))),
        );
        world.at(22.0).await;
        node.control.reload(world.workload(""));
        world.at(40.0).await;
        assert_eq!(
            (world.outcomes("a"), world.started("b")),
            (vec!["succeeded 10".to_owned(), "succeeded 20".into()], vec![15, 18, 21])
        );
    });
}

#[test]
fn full_nodes_lose_no_tick_however_long_it_waits() {
    story(async |world| {
        let jobs = (0..6).map(|number| {
            job("10 0 0 * * *", 100.0, 0.0, "catch_up = 'none'")
                .replace("'a'", &format!("'{number}'"))
        });
        let list = format!("max_concurrent = 1\n{}", jobs.collect::<String>());
        (0..2).for_each(|_| _ = world.start("n", &list));
        world.at(100.0).await;
        assert_eq!(world.ledger.lock().unwrap().len(), 2);
        world.at(315.0).await;
        (0..6).for_each(|number| assert_eq!(world.outcomes(&number.to_string()), ["succeeded 10"]));
    });
}

#[test]
fn a_dependant_runs_once_when_all_have_succeeded_and_a_rerun_releases_it() {
    story(async |world| {
        let list = |failure_rate| {
            let others = "[[job]]\nname = 'b'\nschedule = '@every 10s'\ncommand = '0 0 0'\n\
                          [[job]]\nname = 'c'\nafter = ['a', 'b']\ncommand = '0 0 0'\n\
                          [[job]]\nname = 'd'\nafter = 'c'\ncommand = '0 0 0'";
            job("@every 20s", 1.0, failure_rate, others)
        };
        let node = world.start("0", &list(1.0));
        world.at(25.0).await;
        assert_eq!([world.outcomes("c"), world.outcomes("d")], [["skipped 20"]; 2]);
        node.control.reload(world.workload(&list(0.0)));
        for (attempt, at) in [(2, 30.0), (3, 45.0)] {
            let tick = super::BEGINNING + super::SECOND * 20;
            world
                .operate("a", |draft, now| operate::rerun(draft, tick, attempt, "me", now).unwrap())
                .await;
            world.at(at).await;
        }
        assert_eq!(
            [world.outcomes("c"), world.outcomes("d")],
            [["skipped 20", "succeeded 20", "succeeded 40"]; 2]
        );
    });
}

#[test]
fn a_busy_job_does_not_starve_another_of_their_lock() {
    story(async |world| {
        let other = quick("* * * * *", "locks = ['x', 'y']").replace("'a'", "'b'");
        three(
            &world,
            &job("@every 1s", 2.0, 0.0, &format!("locks = 'x'\noverlap = 'queue'\n{other}")),
        );
        world.at(63.5).await;
        assert_eq!(world.outcomes("b"), ["succeeded 60"]);
    });
}

#[test]
fn a_dead_nodes_share_starts_within_100_ms() {
    story(async |world| {
        let nodes = three(&world, &quick("@every 10s", ""));
        world.at(19.9).await;
        holder(&world, &nodes).machine.crash();
        world.at(21.0).await;
        assert!((20.0..20.1).contains(&start_times(&world)[1]), "{:?}", start_times(&world));
    });
}

#[test]
fn idle_jobs_cost_the_store_nothing() {
    let requests = [10, 2_000].map(|jobs| {
        simulate(0, async |world| {
            let list: String = (0..jobs)
                .map(|number| quick("@yearly", "").replace("'a'", &format!("'{number}'")))
                .collect();
            three(&world, &list);
            world.at(10.0).await;
            let before = world.store.lock().unwrap().requests;
            world.at(50.0).await;
            world.store.lock().unwrap().requests - before
        })
    });
    assert!(requests[1] < requests[0] * 11 / 10, "{requests:?}");
}

#[test]
fn a_removed_job_ages_out_after_thirty_days() {
    simulate(0, async |world| {
        let node = world.start("0", &quick("@every 1s", ""));
        world.at(5.5).await;
        node.control.reload(world.workload(""));
        let is_stored = || world.store.lock().unwrap().data.has(&key::job("a", None));
        for (days, at, kept) in [(0, 100.0, true), (29, 3_800.0, true), (31, 7_500.0, false)] {
            world.store.lock().unwrap().clock_error = days * 86_400_000_000;
            world.at(at).await;
            assert_eq!((is_stored(), world.outcomes("a").len()), (kept, if kept { 5 } else { 0 }));
        }
    });
}
