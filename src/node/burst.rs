//! When many jobs are due at once, only their claims and starts happen at the tick. The requests
//! are built before it, and settled after it. No claim is sent before its tick.

use super::answer::Answer;
use super::claim::Batch;
use super::membership::Standing;
use super::scheduler::Scheduler;
use super::slots::{Slot, SlotId};
use crate::lease::Sense;
use crate::model::Action;
use crate::store::{BATCH, StoreError};
use crate::time::{Moment, Time};

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// The time to allow for building one claim, and then for getting it granted.
const CLAIM_COST: Duration = Duration::from_micros(12);
const SHORTEST_LEAD: Duration = Duration::from_millis(4);
/// Building starts no sooner, so that little can change meanwhile.
const LONGEST_LEAD: Duration = Duration::from_millis(500);
/// No more answers are settled while this many attempts are busy, which bounds memory.
const MOST_BUSY: usize = BATCH;
/// Claims that were not prepared are late already, so few of them may wait to be settled.
const MOST_UNPREPARED: usize = 8;
/// Up to this many claims are no burst.
const FEW: usize = 256;

#[derive(Default)]
pub struct Burst {
    /// The tick that was last prepared for, and what that was decided on.
    tick: Time,
    standing: Arc<Standing>,
    unbuilt: VecDeque<SlotId>,
    prepared: VecDeque<Batch>,
    /// Prepared requests that have no answer yet, sent or not.
    unanswered: usize,
    /// Many of those are due.
    is_crowded: bool,
    first_answer: Option<Moment>,
    /// Until then the cluster is busy with claims.
    until: Moment,
    /// Answers whose work has been started.
    unsettled: VecDeque<(Batch, Answer)>,
    /// The earliest moment at which one of those needs attention.
    settle_by: Option<Moment>,
    /// Second looks wait no longer than this, even if one burst follows another.
    look_by: Option<Moment>,
}

/// Commands wait for their spawns anyway, and locks must be read at the time.
fn can_prepare(slot: &Slot) -> bool {
    let is_free = slot.leads && !slot.queued && !slot.in_flight && slot.holder.is_none();
    let job = slot.job.as_ref().filter(|_| is_free);
    job.is_some_and(|job| job.policy.locks.is_empty() && !matches!(job.action, Action::Command(_)))
}

impl Burst {
    /// A slow store may have served this node first, and then others need as long again. The time
    /// until the first answer is left out, since a store that is only far away is not busy.
    pub(super) fn answered(&mut self, now: Moment) {
        self.unanswered -= 1;
        if self.is_crowded {
            let busy_for = now.since(*self.first_answer.get_or_insert(now));
            self.until = self.until.max(now + LONGEST_LEAD.min(busy_for * 2));
            self.first_answer.take_if(|_| self.unanswered == 0);
            self.is_crowded = self.unanswered > 0;
        }
    }

    /// While the store is busy with those who go first, a second look would only race them.
    fn look_at(&self) -> Moment {
        self.look_by.map_or(Moment::NEVER, |by| by.min(self.ends_at()))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Whether claims that were not prepared must wait until answers have been settled.
    pub(super) fn is_clogged(&self) -> bool {
        self.unsettled.iter().filter(|(batch, _)| !batch.is_prepared).count() >= MOST_UNPREPARED
    }

    fn ends_at(&self) -> Moment {
        if self.is_crowded { Moment::NEVER } else { self.until }
    }
}

impl Scheduler {
    /// Notes that this node has `count` more jobs to look at, and so the others have as many.
    pub(super) fn expect_claims(&mut self, count: usize, from: Moment) {
        if count > FEW {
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
            if let Some(mut batch) = batch {
                batch.is_prepared = true;
                self.burst.unanswered += 1;
                self.burst.prepared.push_back(batch);
            }
            self.burst.unbuilt = unbuilt;
        }
        if !self.slots.second_looks.is_empty() {
            self.burst.look_by.get_or_insert(sense.moment + LONGEST_LEAD);
        }
        if self.burst.look_at() <= sense.moment {
            self.burst.look_by = None;
            for id in std::mem::take(&mut self.slots.second_looks) {
                self.slots.all[id].fresh = false;
                self.slots.enqueue(id);
            }
        }
        if self.settle_at() <= sense.moment
            && let Some((batch, answer)) = self.burst.unsettled.pop_front()
        {
            self.burst.settle_by.take_if(|_| self.burst.unsettled.is_empty());
            self.settle(batch, answer);
        }
    }

    fn send_prepared(&mut self, sense: &Sense) {
        let count = self.burst.prepared.iter().map(|batch| batch.asked.len()).sum();
        self.burst.is_crowded |= count > FEW;
        self.expect_claims(count, self.shared.parts.session.when(self.burst.tick));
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

    pub(super) fn settle_after_burst(
        &mut self,
        batch: Batch,
        answer: Answer,
        by: Moment,
        sense: &Sense,
    ) {
        let (has_room, burst) = (self.has_room_to_settle(), &mut self.burst);
        let is_calm = has_room && sense.moment >= burst.ends_at() && burst.unsettled.is_empty();
        if is_calm || sense.moment >= by {
            return self.settle(batch, answer);
        }
        burst.settle_by = Some(burst.settle_by.map_or(by, |earliest| earliest.min(by)));
        burst.unsettled.push_back((batch, answer));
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

    fn has_room_to_settle(&self) -> bool {
        self.shared.busy_attempts.load(Ordering::Relaxed) < MOST_BUSY
    }

    fn settle_at(&self) -> Moment {
        let has_room = self.has_room_to_settle();
        let by = |by: Moment| match () {
            () if self.shared.aborting.is_cancelled() => Moment(0),
            () if has_room && self.burst.is_clogged() => Moment(0),
            () if has_room => by.min(self.burst.ends_at()),
            () => by,
        };
        self.burst.settle_by.map_or(Moment::NEVER, by)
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

        builds_at.min(self.burst.look_at()).min(self.settle_at())
    }
}
