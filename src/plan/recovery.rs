//! What is in doubt after the store forgot.
//!
//! Each surviving node writes back the records that it knew, and a grant is always known to the
//! node that got it. So only a node that does not report can have run something without a trace.

use super::admit::{self, is_fresh};
use super::{Draft, View};
use crate::model::{Epoch, JobDef, Outcome, PRESENCE_LIFE, Presence, Record, Stamp, Testimony};
use crate::time::Time;
use uuid::Uuid;

const IN_DOUBT: &str =
    "in doubt: the store lost data, and a node that may have run it did not report";

const OUTCOMES_LOST: &str = "the store lost the outcomes of these ticks; not all had succeeded";

/// The nodes that were alive in the gap and have not reported. `None` if no survivor has reported,
/// so that nobody can tell.
pub fn silent_nodes(epoch: Epoch, roster: &[(Stamp, &Presence)]) -> Option<Vec<Uuid>> {
    let reported =
        |id: Uuid| roster.iter().any(|(_, node)| node.id == id && node.reported == epoch.id);
    let kept = epoch.kept.unwrap_or(epoch.id);
    let heard = testimonies(epoch, roster).map(|testimony| testimony.heard).max()?;
    // The restored roster knows better only than survivors that were cut off before it was saved.
    let restored = roster.iter().filter(|(version, node)| {
        heard < kept
            && Time(*version) + PRESENCE_LIFE > Time(kept)
            && node.started_at < Time(epoch.id)
    });
    let known = testimonies(epoch, roster).flat_map(|testimony| testimony.live.iter().copied());
    Some(known.chain(restored.map(|(_, node)| node.id)).filter(|&id| !reported(id)).collect())
}

/// The time up to which open ticks and owed attempts may already have run.
pub fn doubt_until(epoch: Epoch, roster: &[(Stamp, &Presence)]) -> Time {
    let Some(kept) = epoch.kept else { return Time::default() };
    if silent_nodes(epoch, roster).is_none_or(|silent| !silent.is_empty()) {
        return Time(epoch.id);
    }
    let doubts = testimonies(epoch, roster).map(|testimony| match testimony.departed_until {
        until if until > kept => testimony.doubt_until.max(Time(until.min(epoch.id))),
        _ => testimony.doubt_until,
    });
    doubts.max().unwrap_or_default()
}

fn testimonies<'a>(
    epoch: Epoch,
    roster: &'a [(Stamp, &Presence)],
) -> impl Iterator<Item = &'a Testimony> {
    let reports = roster.iter().filter(move |(_, node)| node.reported == epoch.id);
    reports.filter_map(|(_, node)| node.testimony.as_ref())
}

/// Records as missed what may already have run, unless the job is idempotent.
pub(super) fn drop_doubtful(draft: &mut Draft, job: &JobDef, view: &View) {
    let until = view.doubt_until;
    if job.policy.idempotent || draft.record.owed.iter().all(|owed| owed.not_before > until) {
        return;
    }
    for owed in std::mem::take(&mut draft.record.owed) {
        if owed.not_before > until {
            draft.record.owed.push(owed);
            continue;
        }
        let last =
            if is_fresh(&owed.work) { owed.last_tick().min(until) } else { owed.last_tick() };
        let doubtful = admit::owed_ticks(&owed, job, last);
        draft.pass(job, doubtful, Outcome::Missed, IN_DOUBT, view.now);
        draft.record.owed.extend(admit::rest_after(owed, job, doubtful.last));
    }
}

/// What to write back when a `survivor`'s copy is ahead of what the store has `restored`.
pub fn restore(mut survivor: Record, restored: &Record) -> Record {
    survivor.lost = lost_outcomes(&survivor, restored);
    // The dependants' records may have gone back too. They ignore what they have heard before.
    let relayed = std::mem::take(&mut survivor.relayed);
    survivor.outbox.splice(..0, relayed);
    merge(survivor, restored)
}

/// Two copies may have gone on apart. The one with the later grant is kept, with the ticks that
/// only the `other` has reached.
pub fn merge(mut kept: Record, other: &Record) -> Record {
    let cursor = kept.cursor;
    if other.cursor > cursor {
        let (beyond, across): (Vec<_>, Vec<_>) = other
            .owed
            .iter()
            .filter(|owed| is_fresh(&owed.work) && owed.last_tick() > cursor)
            .partition(|owed| owed.work.tick > cursor);
        let tried = other.owed.iter().map(|owed| &owed.work).filter(|work| !is_fresh(work));
        let tried = tried.chain(other.lease.iter().map(|held| &held.work)).map(|work| work.tick);
        let unclear = tried.chain(across.iter().map(|owed| owed.last_tick())).max();
        kept.lost = span([kept.lost, unclear.filter(|&to| to > cursor).map(|to| (cursor, to))]);
        kept.owed.extend(beyond.into_iter().cloned());
        (kept.cursor, kept.streak) = (other.cursor, None);
    }
    if other.history.end > kept.history.end {
        (kept.history.end, kept.streak) = (other.history.end, None);
    }
    kept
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
    use crate::model::{Owed, Signal, Work};

    #[test]
    fn a_merge_keeps_the_ticks_that_only_the_losing_copy_owed() {
        let owed =
            |tick| Owed { work: Work::first(Time(tick)), not_before: Time(tick), through: None };
        let kept = Record { cursor: Time(20), ..Record::default() };
        let other =
            Record { cursor: Time(24), owed: vec![owed(20), owed(24)], ..Record::default() };
        let merged = merge(kept, &other);
        assert_eq!((merged.cursor, merged.owed, merged.lost), (Time(24), vec![owed(24)], None));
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
        assert_eq!(restore(survivor, &Record::default()).outbox, relayed);
    }
}
