//! Joins a node's copy of a record with what a store that forgot has of it.

use super::Draft;
use super::admit::{self, is_fresh};
use super::operate::ACTIONS_KEPT;
use crate::model::{JobDef, Outcome, Owed, Record, Signal, Work};
use crate::schedule::Schedule;
use crate::time::Time;

const OUTCOMES_LOST: &str = "the store lost the outcomes of these ticks; not all had succeeded";

/// What to write back when a `survivor`'s copy, which was `written_at`, is ahead of what the store
/// has `restored`. Alerts that were raised since are kept.
pub fn restore(mut survivor: Record, written_at: Time, restored: &Record) -> Record {
    // The dependants' records may have gone back too. They ignore what they have heard before.
    let relayed = std::mem::take(&mut survivor.relayed);
    survivor.outbox.splice(..0, relayed);
    let is_new = |signal: &Signal| matches!(signal, Signal::Alert { at, .. } if *at > written_at);
    survivor.inbox.extend(restored.inbox.iter().filter(|signal| is_new(signal)).cloned());
    survivor.outbox.extend(restored.outbox.iter().filter(|(_, signal)| is_new(signal)).cloned());
    merge(survivor, restored)
}

/// Two copies may have gone on apart. The one with the later grant is kept, with the ticks that
/// only the `other` has reached.
pub fn merge(mut kept: Record, other: &Record) -> Record {
    merge_actions(&mut kept, other);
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
        let is_tried = |work: &&Work| work.requested_by.is_none() && work.attempt > 1;
        let retried = other.owed.iter().map(|owed| &owed.work).filter(is_tried);
        let held =
            other.lease.iter().map(|held| &held.work).filter(|work| work.requested_by.is_none());
        let unclear = retried.chain(held).map(|work| work.tick).max();
        kept.lost = span([kept.lost, unclear.filter(|&to| to > cursor).map(|to| (cursor, to))]);

        (kept.cursor, kept.streak) = (other.cursor, None);
    }
    if other.history.end > kept.history.end {
        (kept.history.end, kept.streak) = (other.history.end, None);
    }
    kept
}

/// Does again what operators did only to the `other` copy.
fn merge_actions(kept: &mut Record, other: &Record) {
    let forgotten =
        kept.actions.first().filter(|_| kept.actions.len() >= ACTIONS_KEPT).map(|oldest| oldest.at);
    let unknown = other
        .actions
        .iter()
        .filter(|acted| Some(acted.at) > forgotten && !kept.actions.contains(acted));
    for acted in unknown.collect::<Vec<_>>() {
        if acted.sets_pause && !kept.actions.iter().any(|own| own.sets_pause && own.at > acted.at) {
            kept.paused = other.paused.clone();
        }
        let is_asked =
            |owed: &&Owed| owed.work.requested_by.is_some() && owed.not_before == acted.at;
        kept.owed.extend(other.owed.iter().filter(is_asked).cloned());
        kept.actions.insert(kept.actions.partition_point(|own| own.at <= acted.at), acted.clone());
    }
    if let Some((own, theirs)) = kept.lease.as_mut().zip(other.lease.as_ref())
        && own.owner == theirs.owner
        && own.cancelled_by.is_none()
    {
        own.cancelled_by = theirs.cancelled_by.clone();
    }
    for (withdrawn, by) in &other.withdrawn {
        let same = kept.owed.extract_if(.., |owed| owed == withdrawn);
        kept.withdrawn.extend(same.map(|owed| (owed, by.clone())));
    }
}

fn part_after(owed: &Owed, cursor: Time) -> Option<Owed> {
    if owed.work.tick > cursor {
        return Some(owed.clone());
    }
    let schedule = Schedule::from_text(&owed.through.as_ref()?.1).ok()?;
    admit::rest_from(owed.clone(), schedule.next_after(cursor)?)
}

pub fn span<const N: usize>(spans: [Option<(Time, Time)>; N]) -> Option<(Time, Time)> {
    spans.into_iter().flatten().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// The ticks whose entries a `survivor`'s copy counts and the `restored` store lacks. Successes
/// alone are let go: an entry that cast doubt on them could get them run again.
pub fn lost_outcomes(survivor: &Record, restored: &Record) -> Option<(Time, Time)> {
    let count = survivor.history.end.saturating_sub(restored.history.end) as usize;
    let successes = survivor.summary.recent().take_while(|&outcome| outcome == Outcome::Succeeded);
    let has_longer_streak = count == 0
        && survivor.cursor > restored.cursor
        && survivor.streak.is_some()
        && survivor.streak != restored.streak;
    let is_trouble =
        has_longer_streak || successes.count() < count.min(survivor.summary.recent().count());
    let is_scheduled = |(work, _): &(&Work, Time)| work.requested_by.is_none();
    let then = restored.pending().filter(is_scheduled).map(|(work, _)| work.tick.just_before());
    let after = then.fold(restored.cursor, Time::min);
    let newest = survivor.pending().find(|&(_, last)| last == survivor.cursor);
    let through = newest.map_or(survivor.cursor, |(work, _)| work.tick.just_before());
    // After a wipe, all of the history is gone, and an entry would say nothing.
    let new = (is_trouble && !restored.schedule.is_empty() && after < through)
        .then_some((after, through));
    // A newcomer has made the record anew, and knew nothing of the ticks before.
    let unseen =
        restored.born.filter(|&born| survivor.born != Some(born) && survivor.cursor < born);
    span([new, unseen.map(|born| (survivor.cursor, born)), survivor.lost, restored.lost])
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
    use crate::plan::operate;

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
    fn what_an_operator_did_to_either_copy_is_kept_once() {
        let (at, mut common) = (Time::from_second, Draft::default());
        let trigger = |draft: &mut Draft, now| {
            operate::trigger(draft, "me", now).unwrap();
            operate::sign(draft, "me", "trigger".into(), false, now);
        };
        trigger(&mut common, at(5));
        let (mut paused, mut triggered) = (common.clone(), common);
        operate::pause(&mut paused, "me", None, false, at(10));
        operate::sign(&mut paused, "me", "pause".into(), true, at(10));
        trigger(&mut triggered, at(30));
        let merged = merge(paused.record.clone(), &triggered.record);
        assert_eq!(merged, merge(triggered.record.clone(), &paused.record));
        assert!(merged.paused.is_some());
        assert_eq!((merged.owed, merged.actions.len()), (triggered.record.owed, 3));
    }
}
