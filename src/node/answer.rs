//! Acting on the store's answer to a claim, which has three results. *Granted* starts an attempt.
//! *Refused* teaches the node the record. *Unknown* starts nothing and gives the tick back.
//!
//! Granted work is started first. All else is *settled* afterwards, which in a rush can wait.

use super::attempt::{Attempt, Started};
use super::claim::{Asked, Batch, Claim, FAILURE_PAUSE, WithLocks, takes_room};
use super::report;
use super::scheduler::{Event, Scheduler};
use super::slots::SlotId;
use crate::handler::future::spawn_all;
use crate::lease::{Lease, Receipt, Records};
use crate::model::{Action, JobDef, Stamp};
use crate::store::{Reply, StoreError};
use crate::time::{Moment, Time};
use futures_util::FutureExt;
use smallvec::smallvec;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tokio::sync::Notify;
use uuid::Uuid;

pub type Answer = Result<(Receipt, Reply), StoreError>;

impl Scheduler {
    pub(super) fn answered(&mut self, mut batch: Batch, answer: Answer) {
        let sense = self.shared.parts.session.sense();
        if batch.is_prepared {
            self.rush.answered(sense.moment);
        }
        let Ok((receipt, reply)) = &answer else { return self.settle(batch, answer) };
        let mut refused = reply.conflicts.iter().map(|(index, _)| *index).peekable();
        let (mut launches, mut settle_by) = (Vec::with_capacity(batch.asked.len()), Moment::NEVER);
        let is_draining = self.shared.draining.is_cancelled();
        for (index, Asked { slot, job, claim, .. }) in batch.asked.iter_mut().enumerate() {
            let mut needs_attention_at = sense.moment;
            if refused.next_if_eq(&index).is_none()
                && let Claim::Made(work) = std::mem::take(claim)
            {
                let attempt = self.granted(job.clone(), batch.owner, batch.decided.now, receipt);
                let is_wanted = !is_draining && self.slots.all[*slot].is_runnable();
                let started =
                    is_wanted.then(|| attempt.start(work, &sense, &mut launches)).flatten();
                if started.is_some() {
                    needs_attention_at = attempt.can_wait_until(sense.moment);
                }
                *claim = Claim::Granted(started);
            }
            settle_by = settle_by.min(needs_attention_at);
        }
        spawn_all(&self.shared.parts.handler_host, launches);
        self.settle_after_rush(batch, answer, settle_by, sense.moment);
    }

    /// Its lease is still without the record.
    fn granted(
        &self,
        job: Arc<JobDef>,
        owner: Uuid,
        decided_at: Time,
        receipt: &Receipt,
    ) -> Attempt {
        let (session, length) = (&self.shared.parts.session, job.policy.lease);
        let lease =
            Lease::granted(session, owner, length, Records::new(), decided_at + length, receipt);
        Attempt { shared: self.shared.clone(), job, lease }
    }

    pub(super) fn settle(&mut self, batch: Batch, answer: Answer) {
        let session = self.shared.parts.session.clone();
        let (mut granted, mut unknown, epoch) = (0, 0, session.sense().epoch.id);
        let mut answer =
            answer.map(|(receipt, reply)| (receipt, reply.conflicts.into_iter().peekable()));
        for (index, Asked { slot: id, job, write, claim, news }) in
            batch.asked.into_iter().enumerate()
        {
            let (slot, is_claim) = (&mut self.slots.all[id], !matches!(claim, Claim::None));
            self.spawns.claimed -=
                usize::from(is_claim && matches!(job.action, Action::Command(_)));
            (slot.in_flight, slot.fresh) = (false, answer.is_ok());
            if let Ok((receipt, conflicts)) = &mut answer {
                match conflicts.next_if(|(conflict, _)| *conflict == index) {
                    Some((_, row)) => {
                        slot.known.learn(row, receipt.epoch);
                        slot.contested |= is_claim;
                    }
                    None => {
                        slot.known.applied(write, receipt);
                        report::news(&job, &news);
                    }
                }
            }
            match (claim, &answer) {
                (Claim::Granted(started), Ok((receipt, _))) => {
                    granted += 1;
                    let mut attempt = self.granted(job, batch.owner, batch.decided.now, receipt);
                    attempt.lease.records.push(self.slots.all[id].known.clone());
                    self.attend(id, attempt, started, epoch);
                }
                (Claim::Made(_), Err(StoreError::Unknown(_))) => {
                    unknown += 1;
                    let (length, records) = (job.policy.lease, smallvec![slot.known.clone()]);
                    let lease =
                        Lease::unknown(&session, batch.owner, length, records, batch.deadline);
                    self.attend(
                        id,
                        Attempt { shared: self.shared.clone(), job, lease },
                        None,
                        epoch,
                    );
                }
                _ => {
                    self.free_room(is_claim && takes_room(&job));
                    let has_failed = answer.as_ref().is_err_and(|error| *error != StoreError::Void);
                    self.look_again(id, has_failed.then_some(FAILURE_PAUSE));
                }
            }
        }
        report::claims("granted", granted);
        report::claims("unknown", unknown);
        if let (Err(error), 1..) = (&answer, unknown) {
            tracing::warn!(claims = unknown, %error, "the result of a claim is unknown; nothing starts, and its tick is given back");
        }
    }

    pub(super) fn answered_with_locks(&mut self, id: SlotId, job: Arc<JobDef>, result: WithLocks) {
        self.lock_requests -= 1;
        let slot = &mut self.slots.all[id];
        slot.in_flight = false;
        let (lease, work) = match result {
            WithLocks::Granted(lease, work) => (lease, Some(work)),
            WithLocks::Unknown(lease) => (lease, None),
            WithLocks::Refused(known, pause) => {
                (slot.known, slot.fresh, slot.leads) = (known, pause.is_none(), true);
                self.free_room(true);
                return self.look_again(id, pause);
            }
        };
        report::claims(if work.is_some() { "granted" } else { "unknown" }, 1);
        slot.known = lease.records[0].clone();
        let is_wanted = !self.shared.draining.is_cancelled() && slot.is_runnable();
        let (sense, mut launches) = (self.shared.parts.session.sense(), Vec::new());
        let attempt = Attempt { shared: self.shared.clone(), job, lease };
        let started =
            work.filter(|_| is_wanted).and_then(|work| attempt.start(work, &sense, &mut launches));
        spawn_all(&self.shared.parts.handler_host, launches);
        self.attend(id, attempt, started, sense.epoch.id);
    }

    /// Has a task see the lease to its end.
    fn attend(&mut self, id: SlotId, attempt: Attempt, started: Option<Started>, epoch: Stamp) {
        let (slot, had_room) = (&mut self.slots.all[id], takes_room(&attempt.job));
        let nudge = slot.holder.insert(Arc::new(Notify::new())).clone();
        if slot.stirred {
            nudge.notify_one();
        }
        if !slot.known.is_reconciled(epoch) {
            self.slots.enqueue(id);
        }
        self.holders += 1;
        self.shared.busy_attempts.fetch_add(1, Ordering::Relaxed);
        self.shared.spawn(attempt.attend(started, nudge).map(move |known| Event::Released {
            id,
            known,
            had_room,
        }));
    }
}
