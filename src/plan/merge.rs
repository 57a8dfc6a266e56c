//! Joins a node's copy of a record with what a store that forgot has of it.

use super::Draft;
use super::admit::{self, is_fresh};
use crate::model::{JobDef, Outcome, Owed, Record, Signal};
use crate::schedule::Schedule;
use crate::time::Time;

const OUTCOMES_LOST: &str = "the store lost the outcomes of these ticks; not all had succeeded";

/// What to write back when a `survivor`'s copy, which was `written_at`, is ahead of what the store
/// has `restored`. What operators and other jobs have added to that since is kept.
pub fn restore(mut survivor: Record, written_at: Time, restored: &Record) -> Record {
    survivor.lost = lost_outcomes(&survivor, restored);
    // The dependants' records may have gone back too. They ignore what they have heard before.
    let relayed = std::mem::take(&mut survivor.relayed);
    survivor.outbox.splice(..0, relayed);
    let is_new = |signal: &Signal| matches!(signal, Signal::Alert { at, .. } if *at > written_at);
    survivor.inbox.extend(restored.inbox.iter().filter(|signal| is_new(signal)).cloned());
    survivor.outbox.extend(restored.outbox.iter().filter(|(_, signal)| is_new(signal)).cloned());
    for acted in restored.actions.iter().filter(|acted| acted.at > written_at) {
        if acted.what.starts_with("pause") || acted.what == "resume" {
            survivor.paused = restored.paused.clone();
        }
        survivor.actions.push(acted.clone());
    }
    let is_asked = |owed: &&Owed| {
        owed.work.requested_by.is_some()
            && owed.work.failures + owed.work.takeovers == 0
            && owed.not_before > written_at
    };
    survivor.owed.extend(restored.owed.iter().filter(is_asked).cloned());
    merge(survivor, restored)
}

/// Two copies may have gone on apart. The one with the later grant is kept, with the ticks that
/// only the `other` has reached.
pub fn merge(mut kept: Record, other: &Record) -> Record {
    for signal in other.inbox.iter().filter(|signal| matches!(signal, Signal::Ended { .. })) {
        if !kept.inbox.contains(signal) {
            kept.inbox.push(signal.clone());
        }
    }
    for sent in other
        .outbox
        .iter()
        .chain(&other.relayed)
        .filter(|(_, signal)| matches!(signal, Signal::Ended { .. }))
    {
        if !kept.outbox.contains(sent) && !kept.relayed.contains(sent) {
            kept.outbox.push(sent.clone());
        }
    }
    if other.upstream.is_some() {
        let released = other.owed.iter().filter(|owed| is_fresh(&owed.work));
        released.for_each(|owed| super::upstream::release_once(&mut kept, owed));
    }
    let cursor = kept.cursor;
    if other.cursor > cursor {
        let fresh = other.owed.iter().filter(|owed| is_fresh(&owed.work));
        kept.owed.extend(fresh.filter_map(|owed| part_after(owed, cursor)));
        let tried = other.owed.iter().map(|owed| &owed.work).filter(|work| !is_fresh(work));
        let tried = tried.chain(other.lease.iter().map(|held| &held.work)).map(|work| work.tick);
        let unclear = tried.max();
        kept.lost = span([kept.lost, unclear.filter(|&to| to > cursor).map(|to| (cursor, to))]);

        (kept.cursor, kept.streak) = (other.cursor, None);
    }
    if other.history.end > kept.history.end {
        (kept.history.end, kept.streak) = (other.history.end, None);
    }
    kept
}

fn part_after(owed: &Owed, cursor: Time) -> Option<Owed> {
    if owed.work.tick > cursor {
        return Some(owed.clone());
    }
    let schedule = Schedule::from_text(&owed.through.as_ref()?.1).ok()?;
    admit::rest_from(owed.clone(), schedule.next_after(cursor)?)
}

fn span<const N: usize>(spans: [Option<(Time, Time)>; N]) -> Option<(Time, Time)> {
    spans.into_iter().flatten().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The ticks whose entries a `survivor`'s copy counts and the `restored` store lacks. Successes
/// alone are let go: an entry that cast doubt on them could get them run again.
fn lost_outcomes(survivor: &Record, restored: &Record) -> Option<(Time, Time)> {
    let count = survivor.history.end.saturating_sub(restored.history.end) as usize;
    let successes = survivor.summary.recent().take_while(|&outcome| outcome == Outcome::Succeeded);
    let is_trouble = successes.count() < count.min(survivor.summary.recent().count());
    let unfinished = |record: &Record| {
        let owed = record.owed.iter().map(|owed| &owed.work);
        owed.chain(record.lease.iter().map(|held| &held.work)).map(|work| work.tick).collect()
    };
    let (then, now): (Vec<Time>, Vec<Time>) = (unfinished(restored), unfinished(survivor));
    let after = then.iter().map(|tick| tick.just_before()).fold(restored.cursor, Time::min);
    let through = if now.contains(&survivor.cursor) {
        survivor.cursor.just_before()
    } else {
        survivor.cursor
    };
    // After a wipe, all of the history is gone, and an entry would say nothing.
    let new = (is_trouble && !restored.schedule.is_empty()).then_some((after, through));
    span([new, survivor.lost, restored.lost])
}

/// Stands in for the lost entries. Alerts and dependants have heard of the real outcomes.
pub(super) fn record_lost(draft: &mut Draft, job: &JobDef, now: Time) {
    let lost = draft.record.lost.take();
    if let Some(ticks) = lost.and_then(|(after, to)| admit::ticks_between(&job.schedule, after, to))
    {
        draft.stand_in(job, ticks.entry(Outcome::Interrupted, OUTCOMES_LOST, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Acted, Work};

    #[test]
    fn a_merge_keeps_the_ticks_that_only_the_losing_copy_owed() {
        let owed =
            |tick| Owed { work: Work::first(Time(tick)), not_before: Time(tick), through: None };
        let kept = Record { cursor: Time(20), ..Record::default() };
        let other =
            Record { cursor: Time(24), owed: vec![owed(20), owed(24)], ..Record::default() };
        let merged = merge(kept, &other);
        assert_eq!((merged.cursor, merged.owed, merged.lost), (Time(24), vec![owed(24)], None));
        let run =
            Owed { through: Some((Time(8_000_000), "@every 4s|UTC".into())), ..owed(4_000_000) };
        assert_eq!(part_after(&run, Time(4_000_000)), Some(owed(8_000_000)));
    }

    #[test]
    fn a_restored_job_tells_its_dependants_again() {
        let entry = Box::new(super::super::draft::Ticks::one(Time(20)).entry(
            Outcome::Succeeded,
            "",
            Time(21),
        ));
        let relayed = vec![("b".to_owned(), Signal::Ended { job: "a".into(), entry })];
        let survivor = Record { relayed: relayed.clone(), ..Record::default() };
        assert_eq!(restore(survivor, Time(22), &Record::default()).outbox, relayed);
    }

    #[test]
    fn what_an_operator_did_after_the_loss_outlasts_the_restore() {
        let mut stored = Draft::default();
        for (at, what) in [(5, "old"), (30, "pause")] {
            super::super::operate::trigger(&mut stored, "me", Time::from_second(at)).unwrap();
            stored.record.actions.push(Acted {
                at: Time::from_second(at),
                by: "me".into(),
                what: what.into(),
            });
        }
        super::super::operate::pause(&mut stored, "me", None, false, Time::from_second(30));
        let merged = restore(Record::default(), Time::from_second(20), &stored.record);
        assert!(merged.paused.is_some());
        assert_eq!(
            (&merged.owed[..], &merged.actions[..]),
            (&stored.record.owed[1..], &stored.record.actions[1..])
        );
    }
}
