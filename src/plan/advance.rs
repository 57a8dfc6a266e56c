//! The step that any node may take on any job at any time, and when the next one is worth taking.

use super::admit::{self, is_fresh};
use super::{Draft, View, alarm, expiry, finish, recovery, upstream, versions};
use crate::model::{Held, JobDef, Outcome, Overlap, Owed, Record, Work};
use crate::time::Time;
use std::time::Duration;
use uuid::Uuid;

/// Why there is nothing for this node to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Held,
    /// Every due tick is claimed or accounted for.
    NothingDue,
    Paused,
    /// The schedule in force is not the version that this node carries.
    OtherVersion,
    Unable,
}

impl Refusal {
    pub fn as_str(self) -> &'static str {
        match self {
            Refusal::Held => "held",
            Refusal::NothingDue => "already_claimed",
            Refusal::Paused => "paused",
            Refusal::OtherVersion => "other_version",
            Refusal::Unable => "unable",
        }
    }
}

/// Brings the record up to `view.now`, and returns the index of the owed attempt to start next.
pub fn advance(draft: &mut Draft, job: &JobDef, view: &View) -> Result<usize, Refusal> {
    let now = view.now;
    versions::register(draft, job, view);
    super::merge::record_lost(draft, job, now);
    if let Some(lease) = &mut draft.record.lease {
        // Only a clock that went back puts the expiry this far ahead.
        if lease.expires > now + lease.length + admit::CLOCK_WENT_BACK {
            lease.expires = now + lease.length;
        }
        if now < expiry(lease, view.steady_since) {
            return Err(Refusal::Held);
        }
        finish::reap(draft, job, now);
    }
    if !view.able {
        return Err(Refusal::Unable);
    }
    if draft.record.schedule != job.schedule.text() {
        return Err(Refusal::OtherVersion);
    }
    for (owed, by) in std::mem::take(&mut draft.record.withdrawn) {
        let ticks = admit::owed_ticks(&owed, job, owed.last_tick());
        draft.pass(
            job,
            ticks,
            Outcome::Cancelled,
            &format!("cancelled by {by} before it started"),
            now,
        );
    }
    admit::rewind(&mut draft.record, job.horizon(now));
    upstream::read_inbox(draft, job, view);
    alarm::catch_up(draft, job, now);
    if job.schedule.is_reboot() && draft.record.boot != view.boot {
        draft.record.boot = view.boot;
        draft.record.owed.push(Owed { work: Work::first(now), not_before: now, through: None });
    }
    recovery::drop_doubtful(draft, job, view);
    // While a tick waits for a node or a lock, later ones stay open, so nothing piles up.
    let paused = draft.record.paused.is_some();
    if paused || !draft.record.owed.iter().any(|owed| is_fresh(&owed.work)) {
        admit::admit(draft, job, &job.schedule, now);
        recovery::drop_doubtful(draft, job, view);
    }
    let next = startable(&draft.record, job).find(|(_, owed)| owed.not_before <= now);
    next.map(|(index, _)| index).ok_or(if paused { Refusal::Paused } else { Refusal::NothingDue })
}

/// The owed attempts that only time holds back, in order.
fn startable<'a>(record: &'a Record, job: &JobDef) -> impl Iterator<Item = (usize, &'a Owed)> {
    let in_order = job.policy.overlap == Overlap::Queue;
    let mut blocked = record.paused.is_some();
    record.owed.iter().enumerate().filter(move |(_, owed)| {
        let scheduled = owed.work.requested_by.is_none();
        let startable = !(scheduled && blocked);
        blocked |= scheduled && in_order;
        startable
    })
}

/// Takes the owed attempt that [`advance`] chose, and leases the job for it.
pub fn grant(
    draft: &mut Draft,
    job: &JobDef,
    view: &View,
    index: usize,
    owner: Uuid,
    node: &str,
) -> Work {
    let now = view.now;
    let owed = draft.record.owed.remove(index);
    let work = owed.work.clone();
    if let Some(rest) = admit::rest_after(owed, job, work.tick) {
        draft.record.owed.insert(index, rest);
    }
    // From here on, an open tick is one that came during the attempt.
    admit::admit(draft, job, &job.schedule, now);
    let length = job.policy.lease;
    draft.record.lease = Some(Held {
        owner,
        node: node.into(),
        since: now,
        expires: now + length,
        length,
        work: work.clone(),
        cancelled_by: None,
    });
    draft.record.attempts += 1;
    draft.record.born.take_if(|born| *born + Duration::from_secs(3_600) < now);
    draft.grants = true;
    work
}

/// When to look at a job again, unless a change is announced first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wake {
    pub at: Time,
    /// The ticks in between were used up while the store's clock was ahead.
    pub stalled: bool,
}

/// How often a job is looked at while another version of its schedule is in force.
const WATCH_OTHER_VERSION: Duration = Duration::from_secs(1);

/// Every node looks at every tick and at every expiry that it has seen, so a node that dies leaves
/// nothing unwatched.
pub fn next_wake(record: &Record, job: &JobDef, view: &View) -> Wake {
    let horizon = job.horizon(view.now);
    let next_tick = admit::next_tick(record, &job.schedule);
    let due = |tick: Option<Time>| tick.map_or(Time::NEVER, |tick| tick + job.delay);
    let upcoming = || due(next_tick.max(job.schedule.next_after(horizon)));
    let at = if let Some(lease) = &record.lease {
        // A tick that is already open is the holder's to settle, but the holder may be leaving.
        expiry(lease, view.steady_since).min(upcoming())
    } else if !view.able {
        upcoming()
    } else if record.schedule != job.schedule.text() {
        view.now + WATCH_OTHER_VERSION
    } else {
        let owed = startable(record, job).map(|(_, owed)| owed.not_before).min();
        let waiting = record.owed.iter().any(|owed| is_fresh(&owed.work));
        let tick = if waiting && record.paused.is_none() { upcoming() } else { due(next_tick) };
        tick.min(owed.unwrap_or(Time::NEVER)).min(alarm::next_wake(record))
    };
    Wake { at, stalled: record.cursor > horizon + admit::CLOCK_WENT_BACK }
}
