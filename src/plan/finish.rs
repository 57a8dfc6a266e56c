//! The three ends of a job's lease: finished, given back, or expired.

use super::{Draft, MOST_OWED, admit, alarm};
use crate::model::{
    ALERT_CHANNEL, Attempted, Entry, Held, JobDef, Lapsed, Outcome, Owed, Stamp, Work,
};
use crate::time::Time;
use std::time::Duration;
use uuid::Uuid;

/// An idempotent tick that keeps killing its node is given up after this many takeovers.
const MOST_TAKEOVERS: u32 = 5;
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);

/// What a holder reports. It is fixed before the first try to store it, so repeats agree.
#[derive(Clone, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    pub started_at: Time,
    pub finished_at: Time,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    /// The least wait before a retry that the job asked for; `None` rules a retry out.
    pub retry_after: Option<Duration>,
    /// The start of what the job printed, if that is to be mailed.
    pub printed: Option<String>,
}

/// What became of a holder's report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settled {
    Released,
    /// The lease had expired and been recorded as interrupted; that entry is now put right.
    Corrected,
    /// The record knows no such owner. This is also what a repeat finds.
    NotOwner,
}

pub fn finish(draft: &mut Draft, job: &JobDef, owner: Uuid, ending: &Ending) -> Settled {
    let settled = if let Some(lease) = draft.record.lease.take_if(|lease| lease.owner == owner) {
        let again = owe_again(draft, job, &lease, ending).is_some();
        draft.log(job, entry(lease, draft.record.token, ending, again));
        let in_force = draft.record.schedule.clone();
        admit::with_schedule(job, &in_force, |schedule| {
            admit::admit_overlapped(draft, job, schedule, ending.finished_at);
        });
        Settled::Released
    } else if let Some(lapsed) = draft.record.lapsed.take_if(|lapsed| lapsed.lease.owner == owner) {
        let again = !withdraw_takeover(draft, &lapsed)
            || owe_again(draft, job, &lapsed.lease, ending).is_some();
        draft.correct(job, lapsed.entry, entry(lapsed.lease, lapsed.token, ending, again));
        Settled::Corrected
    } else {
        return Settled::NotOwner;
    };
    alarm::mail_output(draft, job, ending);
    draft.announce |= !draft.record.owed.is_empty() || !draft.record.inbox.is_empty();
    settled
}

/// Undoes a claim whose attempt never started.
pub fn give_back(draft: &mut Draft, owner: Uuid) -> Settled {
    let (lease, settled) = if let Some(lease) =
        draft.record.lease.take_if(|held| held.owner == owner)
    {
        (lease, Settled::Released)
    } else if let Some(lapsed) = draft.record.lapsed.take_if(|lapsed| lapsed.lease.owner == owner) {
        if !withdraw_takeover(draft, &lapsed) {
            return Settled::NotOwner;
        }
        draft.entries.push((lapsed.entry, None));
        if lapsed.entry + 1 == draft.record.history.end {
            draft.record.summary.pop();
        }
        (lapsed.lease, Settled::Corrected)
    } else {
        return Settled::NotOwner;
    };
    // Dated from the claim: if the store forgets and this is repeated, the tick is in doubt.
    draft.record.owed.insert(0, Owed { work: lease.work, not_before: lease.since, through: None });
    draft.announce = true;
    settled
}

/// Records an expired lease. Ticks that came meanwhile stay open: the attempt may never have run.
pub(super) fn reap(draft: &mut Draft, job: &JobDef, now: Time) {
    let Some(lease) = draft.record.lease.take() else { return };
    let ending = expired(&lease, now);
    let takeover = owe_again(draft, job, &lease, &ending);
    let token = draft.record.token;
    let news = entry(lease.clone(), token, &ending, takeover.is_some());
    draft.news.push(news.clone());
    let entry = draft.log(job, news);
    draft.record.lapsed = Some(Box::new(Lapsed { lease, token, entry, takeover }));
    draft.announce = true;
}

/// The same for a job that no node lists, so that its settings are unknown and nothing follows.
pub fn reap_unlisted(draft: &mut Draft, now: Time) {
    let Some(lease) = draft.record.lease.take() else { return };
    let (ending, token) = (expired(&lease, now), draft.record.token);
    draft.log_unreported(u64::MAX, entry(lease, token, &ending, false));
}

fn expired(lease: &Held, now: Time) -> Ending {
    Ending {
        outcome: Outcome::Interrupted,
        started_at: lease.since,
        finished_at: now,
        exit_code: None,
        reason: Some("its lease expired".into()),
        retry_after: None,
        printed: None,
    }
}

/// False if it is too late: another node has started the tick again.
fn withdraw_takeover(draft: &mut Draft, lapsed: &Lapsed) -> bool {
    let Some(takeover) = &lapsed.takeover else { return true };
    let position = draft.record.owed.iter().position(|owed| owed.work == *takeover);
    position.map(|index| draft.record.owed.remove(index)).is_some()
}

fn owe_again(draft: &mut Draft, job: &JobDef, lease: &Held, ending: &Ending) -> Option<Work> {
    let policy = &job.policy;
    let (work, wait) = match ending.outcome {
        _ if lease.cancelled_by.is_some() => return None,
        // Whoever tests an alert channel is waiting for the answer.
        _ if job.name.starts_with(ALERT_CHANNEL) && lease.work.message.is_none() => return None,
        Outcome::Failed | Outcome::TimedOut
            if lease.work.failures < policy.retries && draft.record.owed.len() < MOST_OWED =>
        {
            let wait =
                backoff(policy.backoff, lease.work.failures, lease.owner).max(ending.retry_after?);
            (Work { failures: lease.work.failures + 1, ..lease.work.clone() }, wait)
        }
        Outcome::Interrupted if policy.idempotent && lease.work.takeovers < MOST_TAKEOVERS => {
            (Work { takeovers: lease.work.takeovers + 1, ..lease.work.clone() }, Duration::ZERO)
        }
        _ => return None,
    };
    let work = Work { attempt: work.attempt + 1, ..work };
    let owed = Owed { work: work.clone(), not_before: ending.finished_at + wait, through: None };
    let index = draft
        .record
        .owed
        .partition_point(|other| other.work.attempt > 1 && other.work.tick < work.tick);
    draft.record.owed.insert(index, owed);
    Some(work)
}

/// Doubles with each failure, plus up to a quarter. The random owner id supplies the jitter.
fn backoff(first: Duration, failures: u32, owner: Uuid) -> Duration {
    let doubled = first.saturating_mul(1 << failures.min(30));
    let jitter = 1.0 + f64::from(owner.as_bytes()[0]) / 1024.0;
    doubled.min(LONGEST_BACKOFF).mul_f64(jitter).min(LONGEST_BACKOFF).max(first)
}

fn entry(lease: Held, token: Stamp, ending: &Ending, owed_again: bool) -> Entry {
    Entry {
        tick: lease.work.tick,
        outcome: ending.outcome,
        finished_at: ending.finished_at,
        reason: ending.reason.clone(),
        run_of: None,
        attempt: Some(Attempted {
            attempt: lease.work.attempt,
            node: lease.node,
            owner: lease.owner,
            token,
            started_at: ending.started_at,
            exit_code: ending.exit_code,
            requested_by: lease.work.requested_by,
            owed_again,
        }),
    }
}
