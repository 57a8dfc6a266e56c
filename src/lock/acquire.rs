//! Taking locks. Whatever a caller gives up on is finished on the keeper's thread, so no claim is
//! left without a cleanup.

use super::hold::{self, Hold, finish_anyway};
use super::{Client, LockError, Wanted};
use crate::lease::{Known, Lease, Records, Sense, claim_patience, sweep};
use crate::model::{Held, Work, key};
use crate::plan::Draft;
use crate::plan::lock::{self, Blocked, Turn};
use crate::store::{Lane, StoreError};
use crate::time::{Moment, Time, format_duration};
use metrics::{counter, histogram};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::oneshot;
use uuid::Uuid;

pub const SWEEP_PERIOD: Duration = Duration::from_secs(600);
const PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(2)..=Duration::from_millis(250);
const MOST_CONTENDED_NAMES: usize = 1_024;

type Answer = oneshot::Sender<Result<Arc<Hold>, LockError>>;

enum Decision {
    Taken {
        expires: Time,
    },
    Blocked(Blocked),
    /// The store has forgotten, and an earlier holder may be running until this moment.
    NewEpoch(Moment),
}

enum Setback {
    /// With the number of waiters ahead.
    Refused(LockError, usize),
    NewEpoch(Moment),
}

struct Acquisition {
    client: Arc<Client>,
    wanted: Wanted,
    records: Records,
    turn_id: u64,
    asked_at: Moment,
    /// Set by the first answer of the store, since only its clock orders waiters.
    since: Option<Time>,
    gives_up_at: Moment,
    /// The owner ids of earlier tries that may have been granted.
    unknown_owners: Vec<Uuid>,
    was_blocked: bool,
    is_in_line: bool,
}

pub async fn acquire(client: Arc<Client>, wanted: Wanted) -> Result<Arc<Hold>, LockError> {
    let host = client.session.host.clone();
    let (asked_at, turn_id) = (host.now(), host.random());
    let records = wanted.names.iter().map(|name| Known::absent(key::lock(name))).collect();
    let gives_up_at = asked_at + wanted.wait;
    let mut acquisition = Acquisition {
        client,
        wanted,
        records,
        turn_id,
        asked_at,
        since: None,
        gives_up_at,
        unknown_owners: Vec::new(),
        was_blocked: false,
        is_in_line: false,
    };
    // The first try mostly succeeds, and is quicker in the caller's own task.
    let first = async move {
        match acquisition.try_once(asked_at).await {
            Ok(lease) => Ok(acquisition.conclude(Ok(lease))),
            Err(setback) => Err(Box::new((acquisition, setback))),
        }
    };
    let (acquisition, setback) = match finish_anyway(&host, first).await {
        Ok(concluded) => return concluded,
        Err(unfinished) => *unfinished,
    };
    let (answer, answered) = oneshot::channel();
    host.spawn(Box::pin(acquisition.go_on(setback, answer)));
    answered.await.expect("the task answers before it ends")
}

impl Acquisition {
    async fn go_on(mut self, mut setback: Setback, mut answer: Answer) {
        let host = self.client.session.host.clone();
        let result = loop {
            let now = host.now();
            let next_try = match setback {
                Setback::NewEpoch(until) => until,
                Setback::Refused(error, _) if now >= self.gives_up_at => {
                    self.leave_line().await;
                    break Err(error);
                }
                Setback::Refused(error, ahead) => {
                    self.gives_up_at.min(now + self.pause(&error, ahead))
                }
            };
            tokio::select! {
                () = host.sleep_until(next_try) => {}
                () = answer.closed() => return self.leave_line().await,
            }
            match self.try_once(host.now()).await {
                Ok(lease) => break Ok(lease),
                Err(next) => setback = next,
            }
        };
        // If nobody is listening any more, the hold is dropped here, which releases it.
        let _ = answer.send(self.conclude(result));
    }

    fn pause(&self, error: &LockError, waiters_ahead: usize) -> Duration {
        let host = &self.client.session.host;
        // The next in line looks often, and nobody looks much more often than is worth it.
        let pause = (host.now().since(self.asked_at) / 50)
            .clamp(*PAUSES.start(), *PAUSES.end() / 5)
            * (1 + waiters_ahead as u32);
        let pause = if matches!(error, LockError::Held { .. }) {
            pause.min(*PAUSES.end())
        } else {
            *PAUSES.end()
        };
        pause.mul_f64(0.5 + (host.random() % 500) as f64 / 1_000.0)
    }

    fn conclude(self, result: Result<Lease, LockError>) -> Result<Arc<Hold>, LockError> {
        let session = &self.client.session;
        // Literal labels need no allocation.
        let count = match &result {
            Ok(_) => counter!("solocron_lock_acquisitions_total", "result" => "acquired"),
            Err(LockError::Held { .. }) => {
                counter!("solocron_lock_acquisitions_total", "result" => "held")
            }
            Err(_) => counter!("solocron_lock_acquisitions_total", "result" => "unknown"),
        };
        count.increment(1);
        let now = session.host.now();
        histogram!("solocron_lock_wait_seconds").record(now.since(self.asked_at));
        self.sweep_if_due();
        result.map(|lease| {
            Hold::new(&self.client, self.wanted.names, lease, now, self.wanted.max_hold)
        })
    }

    async fn try_once(&mut self, now: Moment) -> Result<Lease, Setback> {
        let (session, length) = (self.client.session.clone(), self.wanted.lease);
        let (owner, deadline) = (session.host.new_id(), now + claim_patience(length));
        let mut records = std::mem::take(&mut self.records);
        let result = session
            .update(Lane::Claim, &mut records, deadline, |drafts, sense| {
                self.decide(drafts, sense, owner)
            })
            .await;
        let (lease, error) = match result {
            Ok((Decision::Taken { expires }, receipt)) => {
                let lease = Lease::granted(&session, owner, length, records, expires, &receipt);
                if lease.trusted_until.since(session.host.now()) >= length / 2 {
                    return Ok(lease);
                }
                (
                    lease,
                    StoreError::Unavailable("the store's answer came too late to be of use".into()),
                )
            }
            Ok((Decision::Blocked(blocked), _)) => {
                self.records = records;
                let name = self.wanted.names[blocked.lock].clone();
                if !std::mem::replace(&mut self.was_blocked, true) {
                    self.client.note_contention(&name);
                }
                return Err(Setback::Refused(
                    LockError::Held { name, holder: blocked.holder },
                    blocked.waiters_ahead,
                ));
            }
            Ok((Decision::NewEpoch(until), _)) => {
                self.records = records;
                let wait = until.since(session.host.now());
                tracing::warn!(
                    "the store is new or has lost data; waiting {} so that no earlier holder is still running",
                    format_duration(wait)
                );
                self.gives_up_at = self.gives_up_at + wait;
                return Err(Setback::NewEpoch(until));
            }
            Err(error @ StoreError::Unknown(_)) => {
                (Lease::unknown(&session, owner, length, records, deadline), error)
            }
            Err(error) => {
                self.records = records;
                return Err(Setback::Refused(LockError::Unknown(error), 0));
            }
        };
        self.records = lease.records.clone();
        self.unknown_owners.push(owner);
        session.host.spawn(Box::pin(async move { _ = hold::release(lease).await }));
        Err(Setback::Refused(LockError::Unknown(error), 0))
    }

    fn decide(&mut self, drafts: &mut [Draft], sense: &Sense, owner: Uuid) -> Decision {
        let length = self.wanted.lease;
        let forgot_at = sense.epoch.kept.map(|_| Time(sense.epoch.id));
        let wait = forgot_at.map_or(Duration::ZERO, |at| {
            (at + length).since(sense.now).min((sense.epoch_sighted + length).since(sense.moment))
        });
        if !wait.is_zero() {
            return Decision::NewEpoch(sense.moment + wait);
        }
        // A client may live for one try, so it cannot insist on having watched the clock itself.
        let steady_since = sense
            .has_jumped
            .then_some(sense.steady_since)
            .max(forgot_at.map(|at| at.min(sense.now)))
            .unwrap_or_default();
        let turn = Turn { since: *self.since.get_or_insert(sense.now), id: self.turn_id };
        self.unknown_owners.iter().for_each(|&owner| _ = lock::release(drafts, owner));
        if let Err(blocked) = lock::check(drafts, turn, sense.now, steady_since) {
            self.is_in_line = sense.moment < self.gives_up_at;
            if self.is_in_line {
                lock::stand_in_line(drafts, turn, sense.now);
            } else if !self.wanted.wait.is_zero() {
                lock::leave_line(drafts, turn, sense.now);
            }
            return Decision::Blocked(blocked);
        }
        let (node, expires) = (self.client.name.clone(), sense.now + length);
        lock::take(
            drafts,
            turn,
            &Held {
                owner,
                node,
                since: sense.now,
                expires,
                length,
                work: Work::default(),
                cancelled_by: None,
            },
        );
        Decision::Taken { expires }
    }

    async fn leave_line(&mut self) {
        if !self.is_in_line {
            return;
        }
        let (session, turn) =
            (&self.client.session, Turn { since: Time::default(), id: self.turn_id });
        let deadline = session.host.now() + lock::WAITER_LIFE;
        let _ = session
            .update(Lane::Finish, &mut self.records, deadline, |drafts, sense| {
                lock::leave_line(drafts, turn, sense.now)
            })
            .await;
    }

    fn sweep_if_due(&self) {
        let (session, sweep_at) = (&self.client.session, &self.client.sweep_at);
        let next = |due: i64| (self.asked_at.0 >= due).then_some((self.asked_at + SWEEP_PERIOD).0);
        if sweep_at.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).is_ok() {
            let swept = session.clone();
            session.host.spawn(Box::pin(async move { drop(sweep::locks(&swept).await) }));
        }
    }
}

impl Client {
    fn note_contention(&self, name: &str) {
        let mut contention = self.contention.lock().unwrap();
        while contention.len() >= MOST_CONTENDED_NAMES && !contention.contains_key(name) {
            contention.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
        }
        *contention.entry(name.into()).or_default() += 1;
    }
}
