//! What is in doubt after the store forgot.
//!
//! Each surviving node writes back the records that it knew, and a grant is always known to the
//! node that got it. So only a node that does not report can have run something without a trace.

use super::admit::{self, is_fresh};
use super::{Draft, View};
use crate::model::{
    Cohort, Epoch, JobDef, Outcome, PRESENCE_LIFE, Presence, Record, Stamp, Testimony,
};
use crate::time::Time;
use uuid::Uuid;

const IN_DOUBT: &str =
    "in doubt: the store may have lost data, and a node that may have run it did not report";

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

pub fn vouching(epoch: Epoch, roster: &[(Stamp, &Presence)]) -> Option<Vec<Cohort>> {
    epoch.kept.map(|_| testimonies(epoch, roster).map(|testimony| testimony.cohort).collect())
}

/// For a node that is about to list itself in the record.
pub(super) fn doubt_if_unvouched(record: &mut Record, view: &View) {
    if let Some((began, cohorts)) = view.vouching
        && !record.schedule.is_empty()
        && !record.carriers.iter().any(|carrier| cohorts.contains(&carrier.cohort))
        && record.summary.last_finished < began
    {
        record.doubt_until = Some(began);
    }
}

fn testimonies<'a>(
    epoch: Epoch,
    roster: &'a [(Stamp, &Presence)],
) -> impl Iterator<Item = &'a Testimony> {
    let reports = roster.iter().filter(move |(_, node)| node.reported == epoch.id);
    reports.filter_map(|(_, node)| node.testimony.as_ref())
}

pub(super) fn doubt_of(record: &Record, view: &View) -> Time {
    view.doubt_until.max(record.doubt_until.unwrap_or_default())
}

/// Records as missed what may already have run, unless the job is idempotent.
pub(super) fn drop_doubtful(draft: &mut Draft, job: &JobDef, view: &View) {
    let until = doubt_of(&draft.record, view);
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
