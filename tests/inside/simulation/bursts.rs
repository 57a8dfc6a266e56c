//! Many jobs due together, whose claims are built before the tick.

use super::super::support::checker::{Rules, judge};
use super::store::Snapshot;
use super::{BEGINNING, SECOND, Step, simulate};
use crate::plan::operate;

const JOBS: usize = 1_800;

fn job_list(jobs: usize) -> String {
    let jobs: String = (0..jobs).map(|number| format!("[[job]]\nname = '{number}'\n")).collect();
    format!("defaults = {{ schedule = '@every 10s', handler = 'work', lease = '2s' }}\n{jobs}")
}

#[test]
fn whatever_happens_just_before_the_tick_no_job_is_early_doubled_or_lost() {
    for (seed, fault) in (0..).zip(["none", "crash", "drain", "reload", "pause", "wipe", "clock"]) {
        simulate(seed, async |world| {
            world.store.lock().unwrap().is_volatile = true;
            let workload = world.workload(&job_list(JOBS));
            let nodes = ["a", "b", "c"].map(|name| world.start_with(name, workload.clone()));
            world.at(9.993).await;
            match fault {
                "crash" => nodes[0].machine.crash(),
                "drain" => nodes[0].control.drain(),
                "reload" => nodes[0].control.reload(world.workload(&job_list(1))),
                "pause" => {
                    world
                        .operate("0", |draft, now| operate::pause(draft, "me", None, false, now))
                        .await
                }
                "wipe" => world.store.lock().unwrap().restore(Snapshot::default()),
                "clock" => world.store.lock().unwrap().clock_error = -1_000_000,
                _ => {}
            }
            world.at(19.0).await;
            let (ledger, tick) =
                (world.ledger.lock().unwrap().clone(), (BEGINNING + SECOND * 10).0);
            let rules: Vec<_> = (0..JOBS).map(|job| Rules::every(&job.to_string(), 10)).collect();
            let violations = judge(&rules, &ledger, &world.history(), tick..tick + 1, false);
            assert!(violations.is_empty(), "{fault}: {:?}", violations[0]);
            let earliest = tick - world.store.lock().unwrap().clock_error;
            assert!(ledger.iter().all(|event| event.at >= earliest), "{fault}");
            if ["none", "crash", "drain"].contains(&fault) {
                let starts = ledger.iter().filter(|event| event.step == Step::Start);
                assert!(starts.map(|event| event.at).max() < Some(tick + 100_000), "{fault}");
            }
            let successes = ledger.iter().filter(|event| event.step == Step::Succeed).count();
            assert_eq!(successes, JOBS - usize::from(fault == "pause"), "{fault}");
        });
    }
}
