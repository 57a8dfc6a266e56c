//! When many jobs are due at once, only their claims and starts happen at the tick. The requests
//! are built before it, and attempts are attended after it. No claim is sent before its tick.

use super::attempt::{Attempt, Started};
use super::claim::{Batch, takes_room};
use super::membership::Standing;
use super::scheduler::{Event, Scheduler};
use super::slots::{Slot, SlotId};
use crate::lease::Sense;
use crate::model::Action;
use crate::store::{BATCH, StoreError};
use crate::time::{Moment, Time};
use futures_util::FutureExt;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// The time to allow for building one claim, and then for getting it granted.
const CLAIM_COST: Duration = Duration::from_micros(12);
const SHORTEST_LEAD: Duration = Duration::from_millis(4);
/// Building starts no sooner, so that little can change meanwhile.
const LONGEST_LEAD: Duration = Duration::from_millis(500);
/// No more attempts are attended while this many are storing outcomes, which bounds memory.
const MOST_FINISHING: usize = BATCH * 3;

#[derive(Default)]
pub struct Burst {
    /// The tick that was last prepared for, and what that was decided on.
    tick: Time,
    standing: Arc<Standing>,
    unbuilt: VecDeque<SlotId>,
    prepared: VecDeque<Batch>,
    /// Until then the cluster is busy with claims.
    until: Moment,
    /// In parts, since one block of this size would fragment the heap.
    unattended: VecDeque<Vec<Begun>>,
    /// The earliest moment at which one of `unattended` needs attention.
    attend_by: Option<Moment>,
}

pub struct Begun {
    pub id: SlotId,
    pub attempt: Attempt,
    pub started: Option<Started>,
}

/// Commands wait for their spawns anyway, and locks must be read at the time.
fn can_prepare(slot: &Slot) -> bool {
    let is_free = slot.leads && !slot.queued && !slot.in_flight && slot.holder.is_none();
    let job = slot.job.as_ref().filter(|_| is_free);
    job.is_some_and(|job| job.policy.locks.is_empty() && !matches!(job.action, Action::Command(_)))
}

impl Scheduler {
    /// Notes that this node has `count` more jobs to look at, and so the others have as many.
    pub(super) fn expect_claims(&mut self, count: usize, from: Moment) {
        if count > BATCH {
            let in_cluster = count * self.planned_for.claimers.len();
            self.burst.until = self.burst.until.max(from + CLAIM_COST * in_cluster as u32 / 3);
        }
    }

    pub(super) fn ride_burst(&mut self, sense: &Sense) {
        let standing = self.membership.standing(sense).cloned();
        if standing.as_ref().is_none_or(|standing| !Arc::ptr_eq(standing, &self.burst.standing)) {
            self.drop_prepared();
        }
        if self.prepare_at() <= sense.moment {
            self.burst.tick = self.slots.next_timer();
            if let Some(standing) = standing {
                (self.burst.standing, self.burst.unbuilt) =
                    (standing, self.slots.fire_early(can_prepare));
            }
        }
        if sense.now >= self.burst.tick {
            self.send_prepared(sense);
        } else if !self.burst.unbuilt.is_empty() {
            let now = self.burst.tick;
            let at_tick = Sense { now, moment: sense.moment + now.since(sense.now), ..*sense };
            let mut unbuilt = std::mem::take(&mut self.burst.unbuilt);
            let batch = self.build_batch(&mut unbuilt, &at_tick);
            self.burst.prepared.extend(batch);
            self.burst.unbuilt = unbuilt;
        }
        if self.attend_at() <= sense.moment {
            self.burst.unattended.pop_front().into_iter().flatten().for_each(spawn_attendant);
        }
        if self.burst.unattended.is_empty() {
            self.burst.attend_by = None;
        }
    }

    fn send_prepared(&mut self, sense: &Sense) {
        self.expect_claims(
            self.burst.prepared.len() * BATCH,
            self.shared.parts.session.when(self.burst.tick),
        );
        std::mem::take(&mut self.burst.unbuilt).into_iter().for_each(|id| self.slots.enqueue(id));
        while self.can_send()
            && let Some(batch) = self.burst.prepared.pop_front()
        {
            // Its leases count from the tick, so one that has waited long is built again.
            let stale_at = batch.decided.moment + batch.deadline.since(batch.decided.moment) / 4;
            match sense.moment < stale_at {
                true => self.send(batch),
                false => self.answered(batch, Err(StoreError::Void)),
            }
        }
    }

    /// Has the jobs looked at in the usual way.
    pub(super) fn drop_prepared(&mut self) {
        std::mem::take(&mut self.burst.unbuilt).into_iter().for_each(|id| self.slots.enqueue(id));
        while let Some(batch) = self.burst.prepared.pop_front() {
            self.answered(batch, Err(StoreError::Void));
        }
    }

    /// Nothing need be done for a handler for a while: it checks its own deadline.
    pub(super) fn attend(&mut self, begun: Begun, sense: &Sense) {
        let (job, burst) = (&begun.attempt.job, &mut self.burst);
        let is_handler = begun.started.is_some() && !matches!(job.action, Action::Command(_));
        if !is_handler || (sense.moment >= burst.until && burst.unattended.is_empty()) {
            return spawn_attendant(begun);
        }
        // If this node's claims take longer than expected, so will those of the others.
        let late = sense.now.since(burst.tick);
        if late < LONGEST_LEAD && sense.moment < burst.until {
            burst.until = burst.until.max(sense.moment + late / 2);
        }
        let slack = (job.policy.lease / 10).min(job.policy.timeout.unwrap_or(Duration::MAX));
        let by = begun.attempt.lease.renew_at.min(sense.moment + slack);
        burst.attend_by = Some(burst.attend_by.map_or(by, |earliest| earliest.min(by)));
        match burst.unattended.back_mut().filter(|part| part.len() < BATCH) {
            Some(part) => part.push(begun),
            None => burst.unattended.push_back(vec![begun]),
        }
    }

    fn prepare_at(&self) -> Moment {
        let (tick, crowd) = (self.slots.next_timer(), self.slots.next_crowd());
        let is_busy = !(self.burst.prepared.is_empty() && self.burst.unbuilt.is_empty());
        if crowd == 0 || tick == self.burst.tick || is_busy {
            return Moment::NEVER;
        }
        self.shared.parts.session.when(tick)
            - LONGEST_LEAD.min(SHORTEST_LEAD + CLAIM_COST * crowd as u32)
    }

    fn attend_at(&self) -> Moment {
        let has_room = self.shared.finishing.load(Ordering::Relaxed) < MOST_FINISHING;
        let by = |by: Moment| match () {
            () if self.shared.aborting.is_cancelled() => Moment(0),
            () if has_room => by.min(self.burst.until),
            () => by,
        };
        self.burst.attend_by.map_or(Moment::NEVER, by)
    }

    /// When the prepared requests are to be sent.
    pub(super) fn next_prepared(&self) -> Time {
        if self.burst.prepared.is_empty() || !self.can_send() {
            Time::NEVER
        } else {
            self.burst.tick
        }
    }

    /// When [`Scheduler::ride_burst`] has something else to do.
    pub(super) fn burst_wake(&self) -> Moment {
        let builds_at = if self.burst.unbuilt.is_empty() { self.prepare_at() } else { Moment(0) };
        builds_at.min(self.attend_at())
    }
}

fn spawn_attendant(Begun { id, attempt, started }: Begun) {
    let (shared, had_room) = (attempt.shared.clone(), takes_room(&attempt.job));
    shared.spawn(attempt.attend(started).map(move |known| Event::Released { id, known, had_room }));
}
