//! Paces claims of commands by how fast this machine spawns them. The rest stay open to other nodes.

use super::Shared;
use super::slots::{Slot, SlotId, Slots};
use crate::time::{Moment, micros};
use std::collections::VecDeque;
use std::time::Duration;

const LONGEST_BACKLOG: usize = 128;
/// The backlog is looked at this often while it is full.
const PAUSE: Duration = Duration::from_millis(20);
const FINISH_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Spawns {
    /// Claims of commands that are on their way.
    pub claimed: usize,
    /// This node's own share comes first, since it was due first.
    waiting: VecDeque<SlotId>,
}

impl Spawns {
    pub(super) fn room(&self, shared: &Shared) -> usize {
        LONGEST_BACKLOG.saturating_sub(self.claimed + shared.parts.launcher.backlog())
    }

    pub(super) fn hold_back(&mut self, id: SlotId, slot: &mut Slot) {
        if !std::mem::replace(&mut slot.awaits_spawn, true) {
            self.waiting.push_back(id);
        }
    }

    /// Waits for half of the room, so that requests stay large.
    fn can_admit(&self, shared: &Shared) -> bool {
        !self.waiting.is_empty() && self.room(shared) >= LONGEST_BACKLOG / 2
    }

    pub(super) fn admit(&mut self, shared: &Shared, slots: &mut Slots) {
        if self.can_admit(shared) && slots.due.is_empty() {
            for id in self.waiting.drain(..self.room(shared).min(self.waiting.len())) {
                let slot = &mut slots.all[id];
                (slot.awaits_spawn, slot.fresh) = (false, false);
                slots.enqueue(id);
            }
        }
    }

    pub(super) fn wake_at(&self, shared: &Shared) -> Moment {
        if self.waiting.is_empty() { Moment::NEVER } else { shared.host().now() + PAUSE }
    }
}

/// While commands wait to be spawned, outcomes are stored together, which leaves more for spawning.
pub(super) async fn await_company(shared: &Shared) {
    if shared.parts.launcher.backlog() > LONGEST_BACKLOG / 8 {
        let (host, period) = (shared.host(), micros(FINISH_PERIOD));
        host.sleep_until(Moment((host.now().0 / period + 1) * period)).await;
    }
}
