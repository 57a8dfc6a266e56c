//! One process's dealings with a store: its clock, its epoch, and conditional updates.

use super::Known;
use super::batch::{Changes, Queue};
use super::store_clock::StoreClock;
use crate::host::Host;
use crate::model::{Epoch, Stamp};
use crate::plan::Draft;
use crate::store::{Change, Lane, Reply, Request, Store, StoreError, Write};
use crate::time::{MICROS_PER_SECOND, Moment, Time, format_duration};
use smallvec::SmallVec;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// No request for a lease waits longer than this for its reply.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// Every request gets this long, which is inside the margin of the shortest lease.
pub(super) const LEAST_PATIENCE: Duration = Duration::from_millis(50);

pub struct Session {
    pub store: Arc<dyn Store>,
    pub host: Arc<dyn Host>,
    state: Mutex<State>,
    pub(super) queues: [Mutex<Queue>; Lane::ALL.len()],
}

#[derive(Default)]
struct State {
    clock: StoreClock,
    seen: Stamp,
    epoch: Epoch,
    epoch_sighted: Moment,
}

/// What a session knows at one moment. Before the first reply, `epoch.id` is 0 and `now` means nothing.
#[derive(Clone, Copy, Debug)]
pub struct Sense {
    pub moment: Moment,
    pub now: Time,
    pub steady_since: Time,
    /// Whether `steady_since` is a jump of the clock, rather than just this session's start.
    pub has_jumped: bool,
    pub epoch: Epoch,
    pub epoch_sighted: Moment,
}

/// What a decision took for granted. The store refuses its write otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub epoch: Stamp,
    pub not_before: Time,
    pub deadline: Moment,
}

#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub sent: Moment,
    pub now: Time,
    pub stamp: Stamp,
    pub epoch: Stamp,
}

impl Sense {
    pub fn terms(&self, deadline: Moment) -> Terms {
        let not_before = if self.epoch.id == 0 { Time::default() } else { self.now };
        Terms { epoch: self.epoch.id, not_before, deadline }
    }
}

impl Session {
    pub fn new(store: Arc<dyn Store>, host: Arc<dyn Host>) -> Arc<Session> {
        Arc::new(Session { store, host, state: Mutex::default(), queues: Default::default() })
    }

    pub fn sense(&self) -> Sense {
        let (state, moment) = (self.state.lock().unwrap(), self.host.now());
        Sense {
            moment,
            now: state.clock.at(moment),
            steady_since: state.clock.steady_since(),
            has_jumped: state.clock.has_jumped(),
            epoch: state.epoch,
            epoch_sighted: state.epoch_sighted,
        }
    }

    /// The moment at which the store's clock will show `time`.
    pub fn when(&self, time: Time) -> Moment {
        self.state.lock().unwrap().clock.when(time)
    }

    /// Sends one request, once.
    pub async fn exchange(
        &self,
        lane: Lane,
        terms: Terms,
        changes: Vec<Change>,
        announced_after: Option<Stamp>,
    ) -> Result<(Receipt, Reply), StoreError> {
        let sent = self.host.now();
        if sent > terms.deadline {
            return Err(StoreError::Unavailable("the store did not answer in time".into()));
        }
        let patience = terms.deadline.since(sent).max(LEAST_PATIENCE);
        let request = {
            let state = self.state.lock().unwrap();
            if state.epoch.id != terms.epoch {
                return Err(StoreError::Void);
            }
            // Only a claim can do harm by being early.
            let not_before = if lane == Lane::Claim { terms.not_before } else { Time::default() };
            let (epoch, not_after) = (terms.epoch, state.clock.at(sent + patience));
            Request {
                lane,
                seen: state.seen,
                epoch,
                not_before,
                not_after,
                patience,
                tag: fastrand::i64(0..1 << 53),
                changes,
                announced_after,
            }
        };
        let timed_out = || {
            StoreError::Unknown(format!("no reply from the store in {}", format_duration(patience)))
        };
        let reply = tokio::time::timeout(patience, self.store.exchange(request))
            .await
            .map_err(|_| timed_out())??;
        let is_current = self.observe(sent, &reply);
        match (reply.accepted, is_current) {
            (false, _) => Err(StoreError::Void),
            (true, false) => {
                Err(StoreError::Unknown("the store has lost data since it replied".into()))
            }
            (true, true) => Ok((
                Receipt { sent, now: reply.now, stamp: reply.stamp, epoch: terms.epoch },
                reply,
            )),
        }
    }

    /// Learns from a reply, unless it comes from an epoch that has ended.
    fn observe(&self, sent: Moment, reply: &Reply) -> bool {
        let (mut state, received) = (self.state.lock().unwrap(), self.host.now());
        state.seen = state.seen.max(reply.stamp);
        if reply.epoch.id < state.epoch.id {
            return false;
        }
        if reply.epoch != state.epoch {
            (state.epoch, state.epoch_sighted) = (reply.epoch, received);
        }
        let jump = state.clock.observe(sent, reply.now, received);
        drop(state);
        if let Some(jump) = jump.filter(|jump| jump.abs() >= MICROS_PER_SECOND) {
            let size = format_duration(Duration::from_micros(jump.unsigned_abs()));
            let direction = if jump > 0 { "ahead" } else { "back" };
            tracing::warn!(
                "the store's clock jumped {direction} by {size}; no lease is taken over for one lease length"
            );
        }
        true
    }

    /// Edits records and writes them back together, again and again until none had changed
    /// meanwhile. Requests of concurrent updates are batched.
    pub async fn update<T>(
        self: &Arc<Self>,
        lane: Lane,
        records: &mut [Known],
        deadline: Moment,
        mut edit: impl FnMut(&mut [Draft], &Sense) -> T,
    ) -> Result<(T, Receipt), StoreError> {
        loop {
            let sense = self.sense();
            let terms = sense.terms(deadline);
            if terms.epoch == 0 {
                match self.submit(lane, terms, Changes::new()).await {
                    Ok(_) | Err(StoreError::Void) => continue,
                    Err(StoreError::Unknown(cause)) => return Err(StoreError::Unavailable(cause)),
                    Err(error) => return Err(error),
                }
            }
            let (value, changes) = decide(records, lane, |drafts| edit(drafts, &sense))?;
            let writes: SmallVec<[Write; 1]> =
                changes.iter().map(|change| change.write.clone()).collect();
            match self.submit(lane, terms, changes).await {
                Ok((receipt, conflicts)) if conflicts.is_empty() => {
                    records
                        .iter_mut()
                        .zip(writes)
                        .for_each(|(known, write)| known.applied(write, &receipt));
                    return Ok((value, receipt));
                }
                Ok((receipt, conflicts)) => {
                    conflicts
                        .into_iter()
                        .for_each(|(index, row)| records[index].learn(row, receipt.epoch));
                }
                Err(StoreError::Void) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Apart from `update`, so that no task holds drafts while it waits: they are large.
fn decide<T>(
    records: &[Known],
    lane: Lane,
    edit: impl FnOnce(&mut [Draft]) -> T,
) -> Result<(T, Changes), StoreError> {
    let (mut one, mut several);
    let drafts: &mut [Draft] = match records {
        [only] => {
            one = only.draft()?;
            std::slice::from_mut(&mut one)
        }
        _ => {
            several = records.iter().map(Known::draft).collect::<Result<Vec<_>, _>>()?;
            &mut several
        }
    };
    let value = edit(drafts);
    let changes = records.iter().zip(&*drafts).enumerate().map(|(index, (known, draft))| {
        let mut change = known.change(draft);
        change.linked = index + 1 < records.len();
        change.confirm |= lane == Lane::Renew && change.write != Write::Nothing;
        change
    });
    Ok((value, changes.collect()))
}
