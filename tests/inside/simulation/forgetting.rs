//! Stories in which the store loses data, or its clock is stepped.

use super::World;
use super::scenarios::{holder, job, quick, start_times, story, three};
use super::store::Snapshot;
use std::sync::Arc;

#[test]
fn a_store_clock_that_goes_an_hour_ahead_and_back_causes_no_flood_no_stall_and_no_repeat() {
    super::simulate(0, async |world| {
        three(&world, &quick("@every 5s", "history = 1000"));
        world.at(12.0).await;
        world.store.lock().unwrap().clock_error = 3_600_000_000;
        world.at(22.0).await;
        world.store.lock().unwrap().clock_error = 0;
        world.at(37.0).await;
        assert_eq!(world.started("a"), [5, 10, 3610, 3615, 3620, 25, 30, 35]);
        world.at(3_627.0).await;
        assert_eq!(
            world.started("a").iter().rev().take(3).collect::<Vec<_>>(),
            [&3625, &3605, &3600]
        );
    });
}

#[test]
fn a_store_clock_that_steps_back_around_a_tick_does_not_repeat_it() {
    for step_at in [9.99, 10.02] {
        story(async |world| {
            three(&world, &quick("@every 10s", ""));
            world.at(step_at).await;
            world.store.lock().unwrap().clock_error = -2_000_000;
            world.at(19.0).await;
            assert_eq!(world.outcomes("a"), ["succeeded 10"]);
        });
    }
}

/// Runs `a` at 10 and 20, loses the store's data at 22, and keeps the store down over the tick at 30.
async fn lose_data(world: &Arc<World>, settings: &str, wipe: bool, kill_holder: bool) {
    world.store.lock().unwrap().is_volatile = true;
    let nodes = three(world, &quick("@every 10s", settings));
    world.at(5.0).await;
    let snapshot =
        if wipe { Snapshot::default() } else { world.store.lock().unwrap().data.clone() };
    world.at(22.0).await;
    kill_holder.then(|| holder(world, &nodes).machine.crash());
    world.store.lock().unwrap().restore(snapshot);
    world.store.lock().unwrap().is_down = true;
    world.at(31.0).await;
    world.store.lock().unwrap().is_down = false;
    world.at(45.0).await;
}

#[test]
fn data_loss_that_the_nodes_live_through_delays_a_tick_by_one_lease_and_loses_none() {
    for wipe in [false, true] {
        story(async |world| {
            lose_data(&world, "", wipe, false).await;
            assert_eq!(
                world.outcomes("a"),
                ["succeeded 10", "succeeded 20", "succeeded 30", "succeeded 40"]
            );
            assert!((33.9..35.5).contains(&start_times(&world)[2]), "{:?}", start_times(&world));
        });
    }
}

#[test]
fn with_a_silent_node_a_tick_in_the_gap_is_missed_unless_the_job_is_idempotent() {
    for (settings, outcome) in [("", "missed 30"), ("idempotent = true", "succeeded 30")] {
        story(async |world| {
            lose_data(&world, settings, false, true).await;
            assert_eq!(
                world.outcomes("a"),
                ["succeeded 10", "succeeded 20", outcome, "succeeded 40"]
            );
        });
    }
}

#[test]
fn a_running_attempt_outlives_a_wipe() {
    story(async |world| {
        world.store.lock().unwrap().is_volatile = true;
        three(&world, &job("* * * * *", 30.0, 0.0, "idempotent = true"));
        world.at(65.0).await;
        world.store.lock().unwrap().restore(Snapshot::default());
        world.at(110.0).await;
        assert_eq!(
            (world.outcomes("a"), world.started("a")),
            (vec!["succeeded 60".to_owned()], vec![60])
        );
    });
}

#[test]
fn outcomes_that_the_store_lost_get_one_entry_unless_all_were_successes() {
    story(async |world| {
        world.store.lock().unwrap().is_volatile = true;
        three(&world, &job("@every 10s", 0.01, 1.0, ""));
        world.at(15.0).await;
        let snapshot = world.store.lock().unwrap().data.clone();
        world.at(32.0).await;
        world.store.lock().unwrap().restore(snapshot);
        world.at(45.0).await;
        // The simulation also remembers the entries that were lost.
        assert_eq!(world.outcomes("a")[3..], ["interrupted 20-30", "failed 40"]);
    });
}

#[test]
fn a_survivor_does_not_vouch_for_a_job_that_it_no_longer_lists() {
    story(async |world| {
        world.store.lock().unwrap().is_volatile = true;
        let list = quick("@every 10s", "catch_up = 'all'");
        let node = world.start("0", &list);
        world.at(15.0).await;
        let snapshot = world.store.lock().unwrap().data.clone();
        world.at(32.0).await;
        node.control.reload(world.workload(&list.replace("'a'", "'b'")));
        world.at(34.0).await;
        world.store.lock().unwrap().restore(snapshot);
        world.at(45.0).await;
        node.control.reload(world.workload(&list.replace("'a'", "'c'")));
        node.control.reload(world.workload(&list));
        world.at(55.0).await;
        assert_eq!(world.started("a"), [10, 20, 30, 40, 50]);
    });
}

#[test]
fn the_lease_of_a_job_that_nobody_lists_any_more_still_gets_its_outcome() {
    super::simulate(0, async |world| {
        let holder = world.start("0", &job("@every 10s", 100.0, 0.0, ""));
        world.at(12.0).await;
        holder.machine.crash();
        world.start("1", "");
        world.at(3_800.0).await;
        assert_eq!(world.outcomes("a"), ["interrupted 10"]);
    });
}
