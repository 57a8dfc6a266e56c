//! Which version of a job's schedule is in force while nodes disagree: of those that live nodes
//! can run, the one that most recently gained its first node.

use super::{Draft, View, admit};
use crate::model::{Carrier, Cohort, JobDef, Record};

/// Lists this node's version in the record, and puts it in force if its turn has come.
pub(super) fn register(draft: &mut Draft, job: &JobDef, view: &View) {
    let mine =
        Carrier { cohort: view.cohort, schedule: job.schedule.fingerprint(), able: view.able };
    let record = &mut draft.record;
    record.unlisted_since = None;
    if !record.carriers.contains(&mine) {
        super::recovery::doubt_if_unvouched(record, view);
        record.carriers.retain(|other| {
            other.cohort != mine.cohort && view.live_cohorts.contains(&other.cohort)
        });
        let beside_same = record.carriers.iter().rposition(|other| other.schedule == mine.schedule);
        record.carriers.insert(beside_same.unwrap_or(record.carriers.len()), mine);
        record.delay = job.delay;
    }
    if record.schedule.is_empty() {
        record.schedule = job.schedule.text().into();
        record.cursor = job.horizon(view.carried_since).max(record.cursor).min(view.now);
        record.born = view.vouching.map(|_| record.cursor);
    } else if record.schedule != job.schedule.text()
        && in_force(record, view.live_cohorts).is_none_or(|schedule| schedule == mine.schedule)
    {
        switch(draft, job, view);
    }
}

fn in_force(record: &Record, live: &[Cohort]) -> Option<u64> {
    let carriers = record.carriers.iter().filter(|carrier| live.contains(&carrier.cohort));
    carriers.max_by_key(|carrier| carrier.able).map(|carrier| carrier.schedule)
}

/// The old schedule accounts for the time until now, and the new one for all that follows.
fn switch(draft: &mut Draft, job: &JobDef, view: &View) {
    let old = std::mem::replace(&mut draft.record.schedule, job.schedule.text().into());
    admit::with_schedule(job, &old, |schedule| {
        if draft.record.lease.as_ref().is_some_and(|lease| view.now < lease.expires) {
            admit::admit_overlapped(draft, job, schedule, view.now);
        }
        admit::admit(draft, job, schedule, view.now);
    });
    draft.record.cursor = draft.record.cursor.max(job.horizon(view.now));
    draft.record.passed_over = None;
    draft.announce = true;
}

/// Whether nodes of this cohort may claim the job.
pub fn may_claim(record: &Record, schedule_in_force: u64, cohort: Cohort) -> bool {
    record.carriers.contains(&Carrier { cohort, schedule: schedule_in_force, able: true })
}
