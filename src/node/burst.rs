//! Builds the requests for a tick just before it, so that at the tick they need only be sent. No
//! claim is sent before its tick.

use super::claim::Batch;
use super::membership::Standing;
use super::scheduler::Scheduler;
use super::slots::{Slot, SlotId};
use crate::lease::Sense;
use crate::model::Action;
use crate::store::StoreError;
use crate::time::{Moment, Time};

use std::collections::VecDeque;
use std::sync::Arc;

use std::time::Duration;

/// The time to allow for building one claim.
const BUILD_COST: Duration = Duration::from_micros(12);
const SHORTEST_LEAD: Duration = Duration::from_millis(4);
/// Building starts no sooner, so that little can change meanwhile.
const LONGEST_LEAD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Burst {
    /// The tick that was last prepared for, and what that was decided on.
    tick: Time,
    standing: Arc<Standing>,
    unbuilt: VecDeque<SlotId>,
    prepared: VecDeque<Batch>,
}

/// Commands wait for their spawns anyway, and locks must be read at the time.
fn can_prepare(slot: &Slot) -> bool {
    let is_free = slot.leads && !slot.queued && !slot.in_flight && slot.holder.is_none();
    let job = slot.job.as_ref().filter(|_| is_free);
    job.is_some_and(|job| job.policy.locks.is_empty() && !matches!(job.action, Action::Command(_)))
}

impl Scheduler {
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
            if let Some(mut batch) = batch {
                batch.is_prepared = true;
                self.rush.expect_answer();
                self.burst.prepared.push_back(batch);
            }
            self.burst.unbuilt = unbuilt;
        }
    }

    fn send_prepared(&mut self, sense: &Sense) {
        let count = self.burst.prepared.iter().map(|batch| batch.asked.len()).sum();
        let tick_at = self.shared.parts.session.when(self.burst.tick);
        self.rush.begin(count, self.planned_for.claimers.len(), tick_at);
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

    fn prepare_at(&self) -> Moment {
        let (tick, crowd) = (self.slots.next_timer(), self.slots.next_crowd());
        let is_busy = !(self.burst.prepared.is_empty() && self.burst.unbuilt.is_empty());
        if crowd == 0 || tick == self.burst.tick || is_busy {
            return Moment::NEVER;
        }
        self.shared.parts.session.when(tick)
            - LONGEST_LEAD.min(SHORTEST_LEAD + BUILD_COST * crowd as u32)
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
        if self.burst.unbuilt.is_empty() { self.prepare_at() } else { Moment(0) }
    }
}
