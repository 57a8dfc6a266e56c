//! Deciding what to ask the store about due jobs.

use super::attempt::Started;
use super::membership::Standing;
use super::scheduler::{Event, Scheduler};
use super::slots::SlotId;
use super::{Shared, report};
use crate::lease::{Known, Lease, PATIENCE, Records, Sense, claim_patience};
use crate::model::{ALERT_CHANNEL, Action, Entry, JobDef, Work, key};
use crate::plan::lock::{self, Turn};
use crate::plan::{self, Draft, View};
use crate::store::{BATCH, Change, Lane, StoreError, Write};
use crate::time::{Moment, Time};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

pub(super) const FAILURE_PAUSE: Duration = Duration::from_millis(100);
const LOCK_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(25)..=Duration::from_millis(500);

/// What one request asks about one job.
pub struct Asked {
    pub slot: SlotId,
    pub job: Arc<JobDef>,
    pub write: Write,
    pub claim: Claim,
    pub news: Vec<Entry>,
}

#[derive(Default)]
pub enum Claim {
    /// The record is only read, or brought up to date.
    #[default]
    None,
    Made(Work),
    /// With the work, if it was started. Otherwise the tick is given back.
    Granted(Option<Started>),
}

pub struct Batch {
    pub asked: Vec<Asked>,
    changes: Vec<Change>,
    pub owner: Uuid,
    pub decided: Sense,
    pub deadline: Moment,
    /// It was built before its tick.
    pub is_prepared: bool,
}

/// The result of claiming a job together with its locks.
pub enum WithLocks {
    Granted(Lease, Work),
    Unknown(Lease),
    /// With the time to wait before asking again, if it is a lock that is in the way.
    Refused(Known, Option<Duration>),
}

fn view<'a>(standing: &'a Standing, sense: &Sense, able: bool, boot: u64) -> View<'a> {
    View {
        now: sense.now,
        steady_since: sense.steady_since,
        doubt_until: standing.doubt_until,
        vouching: standing.vouching.as_deref().map(|cohorts| (Time(standing.epoch), cohorts)),
        carried_since: standing.carried_since,
        cohort: standing.cohort,
        live_cohorts: &standing.live_cohorts,
        able,
        boot,
    }
}

/// Alerts go out even from a full node, and a slow receiver takes no job's place.
pub(super) fn takes_room(job: &JobDef) -> bool {
    !job.name.starts_with(ALERT_CHANNEL)
}

impl Scheduler {
    /// Works through `jobs` until one request is full.
    pub(super) fn build_batch(
        &mut self,
        jobs: &mut VecDeque<SlotId>,
        sense: &Sense,
    ) -> Option<Batch> {
        let standing = self.membership.standing(sense).cloned();
        let owner = self.shared.host().new_id();
        let size = jobs.len().min(BATCH);
        let mut batch = Batch {
            asked: Vec::with_capacity(size),
            changes: Vec::with_capacity(size),
            owner,
            decided: *sense,
            deadline: sense.moment + PATIENCE,
            is_prepared: false,
        };
        // Looking at a job that needs nothing is quick, but not so quick that renewals can wait for all.
        for _ in 0..BATCH * 4 {
            let Some(id) = jobs.pop_front() else { break };
            if let Some((change, asked)) = self.consider(id, sense, standing.as_ref(), owner) {
                if matches!(asked.claim, Claim::Made(_)) {
                    batch.deadline =
                        batch.deadline.min(sense.moment + claim_patience(asked.job.policy.lease));
                }
                self.slots.all[id].in_flight = true;
                batch.changes.push(change);
                batch.asked.push(asked);
            }
            if batch.changes.len() == BATCH {
                break;
            }
        }
        Some(batch).filter(|batch| !batch.changes.is_empty())
    }

    pub(super) fn send(&mut self, mut batch: Batch) {
        self.requests += 1;
        let (session, terms) =
            (self.shared.parts.session.clone(), batch.decided.terms(batch.deadline));
        let changes = std::mem::take(&mut batch.changes);
        self.shared.spawn(async move {
            Event::Answered(
                Box::new(batch),
                session.exchange(Lane::Claim, terms, changes, None).await,
            )
        });
    }

    fn consider(
        &mut self,
        id: SlotId,
        sense: &Sense,
        standing: Option<&Arc<Standing>>,
        owner: Uuid,
    ) -> Option<(Change, Asked)> {
        let slot = &mut self.slots.all[id];
        slot.queued = false;
        let job = slot.job.clone().filter(|_| !slot.in_flight)?;
        let ask = |change: Change, claim, news| {
            let asked =
                Asked { slot: id, job: job.clone(), write: change.write.clone(), claim, news };
            Some((change, asked))
        };
        if !slot.known.is_reconciled(sense.epoch.id) {
            return ask(slot.known.check(), Claim::None, Vec::new());
        }
        if slot.holder.is_some() {
            return None;
        }
        let Some(standing) = standing else {
            self.parked.insert(id);
            return None;
        };
        let is_command = matches!(job.action, Action::Command(_));
        let must_wait = is_command && self.spawns.room(&self.shared) == 0;
        if must_wait && !slot.fresh {
            self.spawns.hold_back(id, slot);
            return None;
        }
        if !slot.fresh && !slot.leads {
            return ask(slot.known.check(), Claim::None, Vec::new());
        }
        let mut draft = slot
            .known
            .draft()
            .inspect_err(|error| tracing::error!(job = &*job.name, "{error}"))
            .ok()?;
        if !draft.record.outbox.is_empty() {
            self.unrelayed.insert(slot.known.key.clone());
        }
        let view = view(standing, sense, slot.able, self.shared.parts.boot);
        let next = plan::advance(&mut draft, &job, &view);
        if let (true, Err(refusal)) = (slot.fresh && std::mem::take(&mut slot.contested), next) {
            report::refusal(refusal.as_str());
        }
        let has_room = self.running < self.max_concurrent || !takes_room(&job);
        match next {
            Ok(_) if must_wait => {
                self.spawns.hold_back(id, slot);
                return None;
            }
            Ok(index) if has_room && job.policy.locks.is_empty() => {
                let work = plan::grant(
                    &mut draft,
                    &job,
                    &view,
                    index,
                    owner,
                    &self.shared.parts.identity.node,
                );
                self.running += usize::from(takes_room(&job));
                self.spawns.claimed += usize::from(is_command);
                let news = std::mem::take(&mut draft.news);
                return ask(slot.known.change(&draft), Claim::Made(work), news);
            }
            Ok(_) if has_room => {
                (slot.in_flight, self.running, self.lock_requests) =
                    (true, self.running + 1, self.lock_requests + 1);
                let claim = claim_with_locks(
                    self.shared.clone(),
                    job.clone(),
                    slot.known.clone(),
                    standing.clone(),
                );
                self.shared.spawn(async move { Event::AnsweredWithLocks(id, job, claim.await) });
                return None;
            }
            // The tick is stored as owed, so it does not age while every node is full.
            Ok(_) => draft.announce = true,
            Err(_) => {}
        }
        let wake = plan::next_wake(&draft.record, &job, &view);
        let news = std::mem::take(&mut draft.news);
        let change = slot.known.change(&draft);
        if change.write != Write::Nothing || !slot.fresh {
            return ask(change, Claim::None, news);
        }
        if wake.stalled
            && std::mem::replace(&mut self.stall_told, sense.steady_since) != sense.steady_since
        {
            tracing::warn!(job = &*job.name, until = %wake.at, "ticks were used up while the store's clock was ahead, and will not run again");
        }
        if next.is_err() {
            self.slots.plan(id, wake.at, &draft.record, standing);
        } else {
            if !std::mem::replace(&mut slot.starved, true) {
                self.starved.push_back(id);
            }
            self.slots.retry(id, sense.now + job.policy.lease);
        }
        None
    }
}

async fn claim_with_locks(
    shared: Arc<Shared>,
    job: Arc<JobDef>,
    known: Known,
    standing: Arc<Standing>,
) -> WithLocks {
    let (session, length) = (&shared.parts.session, job.policy.lease);
    let (owner, deadline) = (session.host.new_id(), session.host.now() + claim_patience(length));
    let turn_id = xxhash_rust::xxh3::xxh3_64(known.key.as_bytes());
    let locks = job.policy.locks.iter().map(|name| Known::absent(key::lock(name)));
    let mut records: Records = [known].into_iter().chain(locks).collect();
    let mut news = Vec::new();
    let decide = |drafts: &mut [Draft], sense: &Sense| {
        let (draft, locks) = drafts.split_first_mut().expect("the job is first");
        if sense.epoch.id != standing.epoch {
            return Err(Some(FAILURE_PAUSE));
        }
        let view = view(&standing, sense, true, shared.parts.boot);
        let decision = plan::advance(draft, &job, &view).map_err(|_| None).and_then(|index| {
            // A job with a backlog goes to the back of the line after each attempt.
            let since = draft.record.owed[index].not_before.max(draft.record.summary.last_finished);
            let turn = Turn { since, id: turn_id };
            if lock::check(locks, turn, sense.now, sense.steady_since).is_err() {
                lock::stand_in_line(locks, turn, sense.now);
                return Err(Some(
                    (sense.now.since(since) / 10).clamp(*LOCK_PAUSES.start(), *LOCK_PAUSES.end()),
                ));
            }
            let work = plan::grant(draft, &job, &view, index, owner, &shared.parts.identity.node);
            lock::take(locks, turn, draft.record.lease.as_ref().expect("it was just granted"));
            Ok((work, sense.now + length))
        });
        news = std::mem::take(&mut draft.news);
        decision
    };
    let result = session.update(Lane::Claim, &mut records, deadline, decide).await;
    if result.is_ok() {
        report::news(&job, &news);
    }
    match result {
        Ok((Ok((work, expires)), receipt)) => WithLocks::Granted(
            Lease::granted(session, owner, length, records, expires, &receipt),
            work,
        ),
        Ok((Err(pause), _)) => {
            report::refusal(if pause.is_some() { "locked" } else { "already_claimed" });
            WithLocks::Refused(records.swap_remove(0), pause)
        }
        Err(StoreError::Unknown(_)) => {
            WithLocks::Unknown(Lease::unknown(session, owner, length, records, deadline))
        }
        Err(_) => WithLocks::Refused(records.swap_remove(0), Some(FAILURE_PAUSE)),
    }
}
