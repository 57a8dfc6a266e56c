//! The node's jobs, and the one timer that serves them all.

use super::Workload;
use super::membership::Standing;
use crate::lease::Known;
use crate::model::{JobDef, Key, Record, Scope, key};
use crate::plan::versions;
use crate::time::Time;
use hashbrown::HashTable;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

/// Every node races for every tick, but each job has one that goes first, so that work is spread
/// and few claims are wasted. The second looks this much later, and then all others.
const HEAD_STARTS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(60), Duration::from_millis(80)];

pub type SlotId = usize;

pub struct Slot {
    /// `None` once a reload has removed it.
    pub job: Option<Arc<JobDef>>,
    pub able: bool,
    pub known: Known,
    /// `known` has just come from the store.
    pub fresh: bool,
    /// This node goes first, and so claims without looking.
    pub leads: bool,
    /// A race was lost, and the reason is still to be counted.
    pub contested: bool,
    pub queued: bool,
    pub in_flight: bool,
    pub starved: bool,
    pub awaits_spawn: bool,
    /// A change was announced that `known` may lack.
    pub stirred: bool,
    /// Set while a task holds or gives back the job's lease. It makes the task read the record.
    pub holder: Option<Arc<Notify>>,
    /// That task's copy of the record, if it ended while `in_flight`.
    pub returned: Option<Box<Known>>,
    wake_at: Time,
    timer_at: Time,
}

#[derive(Default)]
pub struct Slots {
    pub all: Vec<Slot>,
    /// Keyed by the slots' own keys, which a map would hold a second time.
    by_key: HashTable<u32>,
    vacant: Vec<SlotId>,
    timers: BTreeMap<Time, Vec<SlotId>>,
    pub due: VecDeque<SlotId>,
    /// Jobs that are due, for which another node goes first.
    pub second_looks: Vec<SlotId>,
}

impl Slot {
    pub fn is_runnable(&self) -> bool {
        self.job.is_some() && self.able
    }
}

impl Slots {
    /// Replaces the jobs, keeping what is known of those that stay. Returns a hash of the list.
    pub fn carry(&mut self, workload: &Workload, host: &str) -> u64 {
        for (id, slot) in self.all.iter_mut().enumerate() {
            let is_idle = !slot.in_flight
                && !slot.queued
                && !slot.starved
                && !slot.awaits_spawn
                && slot.holder.is_none();
            if slot.job.take().is_none()
                && is_idle
                && let Ok(entry) =
                    self.by_key.find_entry(hash(&slot.known.key), |&found| found as SlotId == id)
            {
                entry.remove();
                self.vacant.push(id);
            }
        }
        let more = workload.jobs.len().saturating_sub(self.all.len());
        self.all.reserve(more);
        self.by_key.reserve(more, |&id| hash(&self.all[id as SlotId].known.key));
        let mut list = 0u64;
        for job in &workload.jobs {
            let key = key::job(&job.name, (job.policy.scope == Scope::Node).then_some(host));
            let id = self.find(&key).unwrap_or_else(|| self.add(key));
            let slot = &mut self.all[id];
            (slot.job, slot.able) = (Some(job.clone()), job.obstacle(&workload.labels).is_none());
            let mut digest = Xxh3::with_seed(job.schedule.fingerprint() ^ u64::from(slot.able));
            digest.update(&job.delay.as_millis().to_be_bytes());
            digest.update(slot.known.key.as_bytes());
            list = list.wrapping_add(digest.digest());
        }
        list
    }

    fn add(&mut self, key: Key) -> SlotId {
        let hashed = hash(&key);
        let slot = Slot {
            job: None,
            able: false,
            known: Known::absent(key),
            fresh: false,
            leads: false,
            contested: false,
            queued: false,
            in_flight: false,
            starved: false,
            awaits_spawn: false,
            stirred: false,
            holder: None,
            returned: None,
            wake_at: Time::NEVER,
            timer_at: Time::NEVER,
        };
        let id = self.vacant.pop().unwrap_or(self.all.len());
        if id == self.all.len() {
            self.all.push(slot)
        } else {
            self.all[id] = slot
        }
        self.by_key.insert_unique(hashed, id as u32, |&id| hash(&self.all[id as SlotId].known.key));
        id
    }

    pub fn find(&self, key: &str) -> Option<SlotId> {
        let found = self.by_key.find(hash(key), |&id| *self.all[id as SlotId].known.key == *key);
        found.map(|&id| id as SlotId)
    }

    pub fn enqueue(&mut self, id: SlotId) {
        if !std::mem::replace(&mut self.all[id].queued, true) {
            self.due.push_back(id);
        }
    }

    /// Has the job's record read again.
    pub fn refresh(&mut self, id: SlotId) {
        let slot = &mut self.all[id];
        (slot.fresh, slot.leads) = (false, false);
        slot.holder.iter().for_each(|holder| holder.notify_one());
        slot.stirred |= slot.in_flight || slot.holder.is_some();
        self.enqueue(id);
    }

    pub fn refresh_all(&mut self) {
        (0..self.all.len()).for_each(|id| self.refresh(id));
    }

    /// Sets the job's timer for `at`, or a little later if other nodes go first.
    pub fn plan(&mut self, id: SlotId, at: Time, record: &Record, standing: &Standing) {
        let slot = &mut self.all[id];
        let Some(job) = &slot.job else { return };
        let score =
            |node: &uuid::Uuid| xxh3_64_with_seed(slot.known.key.as_bytes(), node.as_u64_pair().1);
        let mine = score(&standing.id);
        let rivals = standing.claimers.iter().filter(|(node, cohort)| {
            (!slot.able || score(node) > mine)
                && versions::may_claim(record, job.schedule.fingerprint(), *cohort)
        });
        let rank = rivals.take(HEAD_STARTS.len() - 1).count();
        (slot.wake_at, slot.leads) = (at, rank == 0);
        self.set_timer(id, at + HEAD_STARTS[rank]);
    }

    /// After nodes have come or gone.
    pub fn plan_again(&mut self, standing: &Standing) {
        for id in 0..self.all.len() {
            let slot = &self.all[id];
            if slot.timer_at != Time::NEVER
                && slot.wake_at != Time::NEVER
                && let Ok(record) = slot.known.record()
            {
                self.plan(id, slot.wake_at, &record, standing);
            }
        }
    }

    pub fn retry(&mut self, id: SlotId, at: Time) {
        self.all[id].wake_at = Time::NEVER;
        self.set_timer(id, at);
    }

    fn set_timer(&mut self, id: SlotId, at: Time) {
        if std::mem::replace(&mut self.all[id].timer_at, at) != at && at != Time::NEVER {
            self.timers.entry(at).or_default().push(id);
        }
    }

    pub fn next_timer(&self) -> Time {
        self.timers.first_key_value().map_or(Time::NEVER, |(&at, _)| at)
    }

    /// How many jobs the next timer is for, at most.
    pub fn next_crowd(&self) -> usize {
        self.timers.first_key_value().map_or(0, |(_, ids)| ids.len())
    }

    /// Takes the jobs that `is_wanted` off the next timer, as if it had fired for them.
    pub fn fire_early(&mut self, is_wanted: impl Fn(&Slot) -> bool) -> VecDeque<SlotId> {
        let Some((&at, ids)) = self.timers.first_key_value() else { return VecDeque::new() };
        let mut fired = VecDeque::new();
        for &id in ids {
            let slot = &mut self.all[id];
            if slot.timer_at == at && is_wanted(slot) {
                (slot.timer_at, slot.fresh) = (Time::NEVER, false);
                fired.push_back(id);
            }
        }
        fired
    }

    pub fn take_second_looks(&mut self) {
        for id in std::mem::take(&mut self.second_looks) {
            self.all[id].fresh = false;
            self.enqueue(id);
        }
    }

    pub fn fire_timers(&mut self, now: Time) {
        while let Some((at, ids)) = self
            .timers
            .first_entry()
            .filter(|timer| *timer.key() <= now)
            .map(|timer| timer.remove_entry())
        {
            // A timer that was set again leaves its old entry behind.
            for id in ids {
                let slot = &mut self.all[id];
                if slot.timer_at == at {
                    (slot.timer_at, slot.fresh) = (Time::NEVER, false);
                    slot.contested |= !slot.leads && slot.able && slot.holder.is_none();
                    if slot.leads { self.enqueue(id) } else { self.second_looks.push(id) }
                }
            }
        }
    }
}

fn hash(key: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(key.as_bytes())
}
