//! The node's one loop. It never waits for the store or for a job: those run as tasks, and come
//! back as events.

use super::answer::Answer;
use super::burst::Burst;
use super::claim::{Batch, WithLocks};
use super::membership::{Membership, Standing};
use super::rush::Rush;
use super::slots::{SlotId, Slots};
use super::spawns::Spawns;
use super::{Shared, Workload, relay};
use crate::lease::{Known, PATIENCE, Sense, sweep};
use crate::model::{JobDef, Key, NodeState, Presence};
use crate::store::{BATCH, Lane, StoreError};
use crate::time::{Moment, Time};
use metrics::gauge;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;

const PULSE_PERIOD: Duration = Duration::from_millis(250);
/// Doubled after each pulse that gets no reply, in case the reply is just large.
const PULSE_PATIENCE: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(16);
/// Idle connections are used this often, so that it is not a claim that finds one dead.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(15);
const SWEEP_PERIOD: Duration = Duration::from_secs(3_600);
const OUTAGE_REMINDER: Duration = Duration::from_secs(30);
/// Enough requests in flight to keep the store busy while the next is built.
const MOST_REQUESTS: usize = 4;
const RELAYED_AT_ONCE: usize = 64;
/// How long a drained node tries to relay signals, send pings and say that it has left.
const FAREWELL: Duration = Duration::from_secs(2);

pub enum Event {
    /// Nothing but a reason to look at the shared state.
    Stirred,
    Reload(Workload),
    Pulsed(Answer),
    Answered(Box<Batch>, Answer),
    AnsweredWithLocks(SlotId, Arc<JobDef>, WithLocks),
    Released {
        id: SlotId,
        known: Known,
        had_room: bool,
    },
    /// With the jobs whose signals are still to be relayed.
    Relayed(Vec<Key>),
}

pub struct Scheduler {
    pub(super) shared: Arc<Shared>,
    pub(super) max_concurrent: usize,
    pub(super) membership: Membership,
    pub(super) slots: Slots,
    pub(super) burst: Burst,
    pub(super) rush: Rush,
    /// Jobs that wait for this node to be allowed to claim.
    pub(super) parked: BTreeSet<SlotId>,
    /// Jobs that wait for room under `max_concurrent`.
    pub(super) starved: VecDeque<SlotId>,
    pub(super) unrelayed: BTreeSet<Key>,
    /// Attempts and claims that count against `max_concurrent`.
    pub(super) running: usize,
    pub(super) holders: usize,
    pub(super) requests: usize,
    pub(super) lock_requests: usize,
    pub(super) spawns: Spawns,
    pub(super) stall_told: Time,
    pub(super) planned_for: Arc<Standing>,
    steady_since: Time,
    is_relaying: bool,
    pulse: Pulse,
    keep_alive_at: Moment,
    sweep_at: Moment,
    leaves_by: Moment,
}

struct Pulse {
    /// `NEVER` while one is in flight.
    next_at: Moment,
    patience: Duration,
    in_contact: bool,
    outage_told_at: Option<Moment>,
}

impl Scheduler {
    pub fn new(shared: Arc<Shared>, workload: Workload) -> Scheduler {
        let (host, name) = (shared.host().clone(), shared.parts.identity.node.clone());
        let me = Presence {
            id: host.new_id(),
            name,
            release: env!("CARGO_PKG_VERSION").into(),
            ..Presence::default()
        };
        let mut scheduler = Scheduler {
            shared,
            max_concurrent: usize::MAX,
            membership: Membership::new(me),
            slots: Slots::default(),
            burst: Burst::default(),
            rush: Rush::default(),
            parked: BTreeSet::new(),
            starved: VecDeque::new(),
            unrelayed: BTreeSet::new(),
            running: 0,
            holders: 0,
            requests: 0,
            lock_requests: 0,
            spawns: Spawns::default(),
            stall_told: Time::default(),
            planned_for: Arc::default(),
            steady_since: Time::default(),
            is_relaying: false,
            pulse: Pulse {
                next_at: host.now(),
                patience: *PULSE_PATIENCE.start(),
                in_contact: false,
                outage_told_at: None,
            },
            keep_alive_at: host.now(),
            sweep_at: host.now() + SWEEP_PERIOD / 60,
            leaves_by: Moment::NEVER,
        };
        scheduler.carry(workload);
        scheduler
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Event>) -> Result<(), StoreError> {
        let session = self.shared.parts.session.clone();
        let mut fatal = None;
        while !self.step(&session.sense()) {
            // Lets requests go out and replies come in between batches.
            tokio::task::yield_now().await;
            let has_work = self.can_look();
            let tick_at = session.when(self.slots.next_timer().min(self.next_prepared()));
            let wake_at = self
                .burst_wake()
                .min(self.rush_wake())
                .min(self.spawns.wake_at(&self.shared))
                .min(self.pulse.next_at)
                .min(self.leaves_by);

            let mut event = tokio::select! {
                biased;
                event = inbox.recv() => event,
                () = std::future::ready(()), if has_work => None,
                () = session.host.sleep_until(wake_at) => None,
                () = session.host.sleep_punctually_until(tick_at) => None,
            };
            while let Some(next) = event {
                let frees_a_request = matches!(next, Event::Answered(..));
                if let Event::Pulsed(Err(error @ StoreError::NewerFormat(_))) = &next {
                    fatal = Some(error.clone());
                    self.shared.aborting.cancel();
                    self.shared.draining.cancel();
                }
                self.handle(next);
                event = if frees_a_request { None } else { inbox.try_recv().ok() };
            }
        }
        self.shared.errands.close();
        let _ = tokio::time::timeout(FAREWELL, self.shared.errands.wait()).await;
        fatal.map_or(Ok(()), Err)
    }

    pub(super) fn can_send(&self) -> bool {
        self.pulse.in_contact && self.requests < MOST_REQUESTS && self.lock_requests < BATCH
    }

    fn can_look(&self) -> bool {
        self.can_send() && !self.slots.due.is_empty() && !self.rush.is_clogged()
    }

    /// Whether any request is unanswered, or its answer unsettled.
    fn has_claims(&self) -> bool {
        self.requests + self.lock_requests > 0 || !self.rush.is_settled()
    }

    /// Does what is due, and says whether the node has finished.
    fn step(&mut self, sense: &Sense) -> bool {
        let has_forgotten = self.membership.follow(sense);
        if has_forgotten
            || std::mem::replace(&mut self.steady_since, sense.steady_since) != sense.steady_since
        {
            self.steady_since = sense.steady_since;
            self.drop_prepared();
            self.slots.refresh_all();
        }
        if self.shared.draining.is_cancelled() && self.membership.me.state == NodeState::Running {
            self.membership.me.state = NodeState::Draining;
            tracing::info!(running = self.holders, "stopping: no more claims");
        }
        let waiting = self.slots.due.len();
        self.slots.fire_timers(sense.now);
        self.rush.expect_claims(
            self.slots.due.len() - waiting,
            self.planned_for.claimers.len(),
            sense.moment,
        );
        let standing = self.membership.standing(sense).cloned();
        if let Some(standing) = &standing {
            self.stand(standing);
        }
        self.ride_burst(sense);
        self.catch_up_with_rush(sense.moment);
        self.spawns.admit(&self.shared, &mut self.slots);
        if self.can_look() {
            let mut due = std::mem::take(&mut self.slots.due);
            let batch = self.build_batch(&mut due, sense);
            self.slots.due = due;
            batch.into_iter().for_each(|batch| self.send(batch));
        }
        let is_idle = self.slots.due.is_empty() && !self.has_claims();
        if is_idle && self.pulse.in_contact && self.membership.me.reported != sense.epoch.id {
            let carried = self.slots.all.iter().filter(|slot| slot.job.is_some());
            if carried.map(|slot| &slot.known).all(|known| known.is_reconciled(sense.epoch.id)) {
                self.membership.me.reported = sense.epoch.id;
            }
        }
        let can_claim = standing.is_some() && self.pulse.in_contact;
        if can_claim && is_idle && !self.shared.became_ready.is_cancelled() {
            tracing::info!(jobs = self.membership.me.jobs, "ready");
            self.shared.became_ready.cancel();
            self.membership.me.is_ready = true;
        }
        self.shared
            .can_claim
            .store(can_claim && self.shared.became_ready.is_cancelled(), Ordering::Relaxed);
        self.relay(sense);
        let has_finished = self.leave(sense);
        let has_news = self.pulse.in_contact
            && self.pulse.next_at != Moment::NEVER
            && self.membership.has_news();
        if !has_finished && (sense.moment >= self.pulse.next_at || has_news) {
            self.send_pulse(sense);
        }
        has_finished
    }

    fn stand(&mut self, standing: &Arc<Standing>) {
        if !Arc::ptr_eq(standing, &self.planned_for) {
            self.planned_for = standing.clone();
            self.slots.plan_again(standing);
        }
        std::mem::take(&mut self.parked).into_iter().for_each(|id| self.slots.enqueue(id));
    }

    fn leave(&mut self, sense: &Sense) -> bool {
        if self.membership.me.state == NodeState::Running || self.holders > 0 || self.has_claims() {
            // Once `leaves_by` is set, nothing is held or claimed any more.
            return sense.moment >= self.leaves_by;
        }
        self.leaves_by = self.leaves_by.min(sense.moment + FAREWELL);
        if !self.is_relaying {
            self.membership.me.state = NodeState::Left;
        }
        let has_said_so =
            self.membership.me.state == NodeState::Left && !self.membership.has_news();
        has_said_so || !self.pulse.in_contact || sense.moment >= self.leaves_by
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Stirred => {}
            Event::Reload(workload) => self.carry(workload),
            Event::Pulsed(result) => self.pulsed(result),
            Event::Answered(batch, result) => {
                self.requests -= 1;
                self.answered(*batch, result)
            }
            Event::AnsweredWithLocks(id, job, result) => self.answered_with_locks(id, job, result),
            Event::Released { id, known, had_room } => {
                if self.shared.draining.is_cancelled()
                    && known.record().is_ok_and(|record| !record.outbox.is_empty())
                {
                    self.unrelayed.insert(known.key.clone());
                }
                let slot = &mut self.slots.all[id];
                (slot.holder, slot.fresh) = (None, true);
                if slot.in_flight {
                    slot.returned = Some(Box::new(known))
                } else {
                    slot.known = known
                }
                self.holders -= 1;
                self.free_room(had_room);
                self.look_again(id, None);
            }
            Event::Relayed(left) => {
                self.is_relaying = false;
                self.unrelayed.extend(left);
            }
        }
    }

    fn carry(&mut self, workload: Workload) {
        self.drop_prepared();
        let job_list = self.slots.carry(&workload, &self.shared.parts.identity.host);
        self.membership.carry(job_list);
        let is_holding = self.holders > 0 || self.has_claims();
        let me = &mut self.membership.me;
        (me.jobs, me.labels) = (workload.jobs.len() as u64, workload.labels.clone());
        // Attempts from before a reload may still hold longer leases.
        let held = if is_holding { me.longest_lease } else { Duration::ZERO };
        me.longest_lease =
            workload.jobs.iter().map(|job| job.policy.lease).fold(held, Duration::max);
        self.max_concurrent = workload.max_concurrent.unwrap_or(usize::MAX);
        self.slots.refresh_all();
    }

    /// After a request or a lease has ended: looks at the job again, at once or after a pause.
    pub(super) fn look_again(&mut self, id: SlotId, pause: Option<Duration>) {
        let slot = &mut self.slots.all[id];
        if slot.in_flight {
            return;
        }
        if let Some(known) = slot.returned.take() {
            (slot.known, slot.stirred) = (*known, true);
        }
        if slot.holder.is_none() && std::mem::take(&mut slot.stirred) {
            (slot.fresh, slot.leads) = (false, false);
        }
        match pause {
            Some(pause) => self.slots.retry(id, self.shared.parts.session.sense().now + pause),
            None => self.slots.enqueue(id),
        }
    }

    pub(super) fn free_room(&mut self, had_room: bool) {
        self.running -= usize::from(had_room);
        // Another node may have taken some of them meanwhile, so all get a look, oldest first.
        for id in self
            .starved
            .drain(..if had_room { self.starved.len().min(BATCH) } else { 0 })
            .collect::<Vec<_>>()
        {
            self.slots.all[id].starved = false;
            self.slots.enqueue(id);
        }
    }

    fn send_pulse(&mut self, sense: &Sense) {
        let session = self.shared.parts.session.clone();
        self.membership.me.running = self.holders as u64;
        gauge!("solocron_attempts_running").set(self.holders as f64);
        let (changes, heard) = (self.membership.pulse(sense), self.membership.me.heard);
        let terms = sense.terms(sense.moment + self.pulse.patience);
        self.pulse.next_at = Moment::NEVER;
        self.shared.spawn(async move {
            Event::Pulsed(session.exchange(Lane::Other, terms, changes, Some(heard)).await)
        });
    }

    fn pulsed(&mut self, result: Answer) {
        let session = self.shared.parts.session.clone();
        let sense = session.sense();
        self.pulse.next_at = sense.moment + PULSE_PERIOD;
        match result {
            Ok((receipt, reply)) if receipt.epoch == sense.epoch.id => {
                if self.pulse.outage_told_at.take().is_some() {
                    tracing::info!("the store answers");
                }
                if !std::mem::replace(&mut self.pulse.in_contact, true) {
                    self.keep_alive_at = sense.moment;
                }
                self.pulse.patience = *PULSE_PATIENCE.start();
                for (key, row) in
                    self.membership.hear(&receipt, reply, &sense, session.host.random().max(1))
                {
                    if let Some(id) = self
                        .slots
                        .find(&key)
                        .filter(|&id| self.slots.all[id].known.version() < row.version)
                    {
                        self.slots.refresh(id);
                    }
                }
                self.shared.opened.store(self.membership.opened(), Ordering::Relaxed);
                self.do_chores(&sense);
            }
            Ok(_) | Err(StoreError::Void) => self.pulse.next_at = sense.moment,
            Err(error) => {
                self.pulse.in_contact = false;
                let (least, most) = PULSE_PATIENCE.into_inner();
                let was_unanswered = matches!(error, StoreError::Unknown(_));
                self.pulse.patience =
                    if was_unanswered { most.min(self.pulse.patience * 2) } else { least };
                if self
                    .pulse
                    .outage_told_at
                    .is_none_or(|told_at| sense.moment > told_at + OUTAGE_REMINDER)
                {
                    self.pulse.outage_told_at = Some(sense.moment);
                    tracing::warn!("waiting for the store: {error}");
                }
            }
        }
        gauge!("solocron_store_up").set(f64::from(self.pulse.in_contact));
    }

    fn do_chores(&mut self, sense: &Sense) {
        let session = &self.shared.parts.session;
        if sense.moment >= self.keep_alive_at {
            self.keep_alive_at = sense.moment + KEEP_ALIVE_PERIOD;
            for lane in [Lane::Claim, Lane::Renew, Lane::Finish] {
                let (session, terms) = (session.clone(), sense.terms(sense.moment + PATIENCE));
                self.shared.host().spawn(Box::pin(async move {
                    drop(session.exchange(lane, terms, Vec::new(), None).await)
                }));
            }
        }
        if let Some(standing) =
            self.membership.standing(sense).filter(|_| sense.moment >= self.sweep_at)
        {
            self.sweep_at = sense.moment + SWEEP_PERIOD;
            if standing.claimers.iter().all(|(node, _)| *node >= standing.id) {
                let (session, live) = (session.clone(), standing.live_cohorts.clone());
                self.shared.host().spawn(Box::pin(async move {
                    let _ = (sweep::locks(&session).await, sweep::jobs(&session, &live).await);
                }));
            }
        }
    }

    fn relay(&mut self, sense: &Sense) {
        if self.is_relaying
            || self.unrelayed.is_empty()
            || !self.pulse.in_contact
            || self.membership.opened() != sense.epoch.id
        {
            return;
        }
        self.is_relaying = true;
        let keys: Vec<Key> =
            std::iter::from_fn(|| self.unrelayed.pop_first()).take(RELAYED_AT_ONCE).collect();
        let shared = self.shared.clone();
        self.shared.spawn(async move {
            if relay::relay(&shared, &keys).await.is_ok() {
                return Event::Relayed(Vec::new());
            }
            shared.host().sleep_until(shared.host().now() + PULSE_PERIOD).await;
            Event::Relayed(keys)
        });
    }
}
