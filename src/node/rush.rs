//! While many claims are on their way, all else would only slow them. So answers wait to be settled,
//! and second looks to be taken, each for a bounded time.

use super::answer::Answer;
use super::claim::Batch;
use super::scheduler::Scheduler;
use crate::store::BATCH;
use crate::time::Moment;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// Up to this many claims are no rush.
const FEW: usize = 256;
/// The store's time to allow for each claim, until answers tell more.
const CLAIM_COST: Duration = Duration::from_micros(4);
/// The longest wait for other nodes' claims.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// Settling pauses this long for the first second looks, which may find a dead node's share.
const LOOKS_FIRST: Duration = Duration::from_millis(40);
/// No more answers are settled while this many attempts are busy, which bounds memory.
const MOST_BUSY: usize = BATCH;
/// Requests that were not prepared are late already, so few of them may wait to be settled.
const MOST_UNPREPARED: usize = 8;

#[derive(Default)]
pub struct Rush {
    /// Prepared requests that have no answer yet, sent or not.
    unanswered: usize,
    /// Those are due, and many.
    is_claiming: bool,
    first_answer: Option<Moment>,
    /// Until then other nodes are taken to be claiming.
    until: Moment,
    /// Answers whose work has been started.
    unsettled: VecDeque<(Batch, Answer)>,
    /// The earliest moment at which one of those needs attention.
    settle_by: Option<Moment>,
    /// Second looks wait no longer, even if one rush follows another.
    look_by: Option<Moment>,
    /// None has been taken since the rush began.
    awaits_looks: bool,
}

impl Rush {
    /// Notes that this node has `count` more jobs to look at, and so have all `nodes`.
    pub fn expect_claims(&mut self, count: usize, nodes: usize, from: Moment) {
        if count > FEW {
            self.until = self.until.max(from + CLAIM_COST * (count * nodes) as u32);
        }
    }

    /// A request has been prepared.
    pub fn expect_answer(&mut self) {
        self.unanswered += 1;
    }

    /// Prepared requests for `count` jobs are due.
    pub fn begin(&mut self, count: usize, nodes: usize, tick_at: Moment) {
        self.is_claiming |= count > FEW;
        self.awaits_looks |= count > FEW;
        self.expect_claims(count, nodes, tick_at);
    }

    /// A slow store may have served this node first, and then others need as long again. The time
    /// until the first answer is left out, since a store that is only far away is not busy.
    pub fn answered(&mut self, now: Moment) {
        self.unanswered -= 1;
        if self.is_claiming {
            let busy_for = now.since(*self.first_answer.get_or_insert(now));
            self.until = self.until.max(now + LONGEST_WAIT.min(busy_for * 2));
            self.first_answer.take_if(|_| self.unanswered == 0);
            self.is_claiming = self.unanswered > 0;
        }
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Whether claims that were not prepared must wait until answers have been settled.
    pub fn is_clogged(&self) -> bool {
        self.unsettled.iter().filter(|(batch, _)| !batch.is_prepared).count() >= MOST_UNPREPARED
    }

    fn ends_at(&self) -> Moment {
        if self.is_claiming { Moment::NEVER } else { self.until }
    }

    fn look_at(&self) -> Moment {
        self.look_by.map_or(Moment::NEVER, |by| by.min(self.ends_at()))
    }
}

impl Scheduler {
    pub(super) fn settle_after_rush(
        &mut self,
        batch: Batch,
        answer: Answer,
        by: Moment,
        now: Moment,
    ) {
        let (has_room, rush) = (self.has_room_to_settle(), &mut self.rush);
        if now >= by || (has_room && now >= rush.ends_at() && rush.is_settled()) {
            return self.settle(batch, answer);
        }
        rush.settle_by = Some(rush.settle_by.map_or(by, |earliest| earliest.min(by)));
        rush.unsettled.push_back((batch, answer));
    }

    /// Does what has waited long enough.
    pub(super) fn catch_up_with_rush(&mut self, now: Moment) {
        if !self.slots.second_looks.is_empty() {
            self.rush.look_by.get_or_insert(now + LONGEST_WAIT);
        }
        if self.rush.look_at() <= now {
            self.rush.look_by = None;
            if std::mem::take(&mut self.rush.awaits_looks) {
                self.rush.until = self.rush.until.max(now + LOOKS_FIRST);
            }
            self.slots.take_second_looks();
        }
        if self.settle_at() <= now
            && let Some((batch, answer)) = self.rush.unsettled.pop_front()
        {
            self.rush.settle_by.take_if(|_| self.rush.unsettled.is_empty());
            self.settle(batch, answer);
        }
    }

    /// When [`Scheduler::catch_up_with_rush`] has something to do.
    pub(super) fn rush_wake(&self) -> Moment {
        self.rush.look_at().min(self.settle_at())
    }

    fn has_room_to_settle(&self) -> bool {
        self.shared.busy_attempts.load(Ordering::Relaxed) < MOST_BUSY
    }

    fn settle_at(&self) -> Moment {
        let Some(by) = self.rush.settle_by else { return Moment::NEVER };
        match self.has_room_to_settle() {
            _ if self.shared.aborting.is_cancelled() => Moment(0),
            true if self.rush.is_clogged() => Moment(0),
            true => by.min(self.rush.ends_at()),
            false => by,
        }
    }
}
