//! Gathers the updates of many tasks into few requests. It never waits for company: a batch is
//! whatever has queued up by the time that a request can be sent.

use super::{Receipt, Session, Terms};
use crate::store::{BATCH, Change, Lane, Row, StoreError, Write};
use crate::time::{Moment, Time};
use foldhash::{HashSet, HashSetExt};
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::oneshot;

pub type Changes = smallvec::SmallVec<[Change; 1]>;
type Outcome = Result<(Receipt, Vec<(usize, Option<Row>)>), StoreError>;

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Submission>,
    senders: usize,
    /// Senders whose request is taking long. They leave room for others.
    stalled: usize,
    /// A sender has been spawned and has not yet taken its first batch.
    starting: bool,
}

struct Submission {
    terms: Terms,
    changes: Changes,
    outcome: oneshot::Sender<Outcome>,
}

/// Who waits for how many of a request's changes.
type Caller = (oneshot::Sender<Outcome>, usize);

const STALLED_AFTER: std::time::Duration = std::time::Duration::from_millis(50);
const MOST_STALLED: usize = 3;

fn most_senders(lane: Lane, waiting: usize) -> usize {
    match lane {
        // A request that hangs must not hold up the renewal of a shorter lease.
        Lane::Renew => 64,
        // A request costs the store as much as twenty changes, so a few wait for the one in flight.
        _ if waiting < BATCH / 2 => 1,
        _ => 3,
    }
}

impl Session {
    pub(super) async fn submit(
        self: &Arc<Self>,
        lane: Lane,
        terms: Terms,
        changes: Changes,
    ) -> Outcome {
        let (outcome, answered) = oneshot::channel();
        {
            let mut queue = self.queues[lane as usize].lock().unwrap();
            queue.waiting.push_back(Submission { terms, changes, outcome });
            self.add_sender(lane, &mut queue);
        }
        answered
            .await
            .unwrap_or_else(|_| Err(StoreError::Unknown("the runtime has shut down".into())))
    }

    fn add_sender(self: &Arc<Self>, lane: Lane, queue: &mut Queue) {
        if !queue.starting
            && queue.senders
                < most_senders(lane, queue.waiting.len()) + queue.stalled.min(MOST_STALLED)
        {
            (queue.starting, queue.senders) = (true, queue.senders + 1);
            self.host.spawn(Box::pin(self.clone().send_batches(lane)));
        }
    }

    async fn send_batches(self: Arc<Self>, lane: Lane) {
        self.queues[lane as usize].lock().unwrap().starting = false;
        while let Some((terms, changes, callers)) = self.take_batch(lane) {
            let result =
                self.stand_aside_if_slow(lane, self.exchange(lane, terms, changes, None)).await;
            let mut result =
                result.map(|(receipt, reply)| (receipt, reply.conflicts.into_iter().peekable()));
            let mut first = 0;
            for (caller, size) in callers {
                let outcome =
                    result.as_mut().map_err(|error| error.clone()).map(|(receipt, conflicts)| {
                        let own = std::iter::from_fn(|| {
                            conflicts.next_if(|(index, _)| *index < first + size)
                        });
                        (*receipt, own.map(|(index, row)| (index - first, row)).collect())
                    });
                let _ = caller.send(outcome);
                first += size;
            }
        }
    }

    async fn stand_aside_if_slow<T>(
        self: &Arc<Self>,
        lane: Lane,
        request: impl Future<Output = T>,
    ) -> T {
        let mut request = std::pin::pin!(request);
        if let Ok(result) = tokio::time::timeout(STALLED_AFTER, &mut request).await {
            return result;
        }
        {
            let mut queue = self.queues[lane as usize].lock().unwrap();
            queue.stalled += 1;
            if !queue.waiting.is_empty() {
                self.add_sender(lane, &mut queue);
            }
        }
        let result = request.await;
        self.queues[lane as usize].lock().unwrap().stalled -= 1;
        result
    }

    /// `None` retires the sender.
    fn take_batch(self: &Arc<Self>, lane: Lane) -> Option<(Terms, Vec<Change>, Vec<Caller>)> {
        let sense = self.sense();
        let mut queue = self.queues[lane as usize].lock().unwrap();
        let mut terms =
            Terms { epoch: sense.epoch.id, not_before: Time::default(), deadline: Moment::NEVER };
        let size = queue.waiting.len().min(BATCH);
        let (mut batch, mut callers, mut later) =
            (Vec::with_capacity(size), Vec::with_capacity(size), Vec::new());
        // By hash: a collision only puts a write off.
        let mut written = HashSet::with_capacity(size);
        let hash = |change: &Change| xxhash_rust::xxh3::xxh3_64(change.key.as_bytes());
        while batch.len() < BATCH
            && let Some(submission) = queue.waiting.pop_front()
        {
            let Submission { changes, .. } = &submission;
            let writes = changes.iter().any(|change| change.write != Write::Nothing);
            if submission.terms.deadline < sense.moment {
                let _ = submission
                    .outcome
                    .send(Err(StoreError::Unavailable("the store did not answer in time".into())));
            } else if submission.terms.epoch != terms.epoch {
                let _ = submission.outcome.send(Err(StoreError::Void));
            } else if writes && changes.iter().any(|change| written.contains(&hash(change))) {
                later.push(submission);
            } else if !submission.outcome.is_closed() {
                written.extend(changes.iter().filter(|_| writes).map(hash));
                terms.not_before = terms.not_before.max(submission.terms.not_before);
                terms.deadline = terms.deadline.min(submission.terms.deadline);
                let size = changes.len();
                callers.push((submission.outcome, size));
                batch.extend(submission.changes);
            }
        }
        if !queue.waiting.is_empty() {
            self.add_sender(lane, &mut queue);
        }
        later.into_iter().rev().for_each(|submission| queue.waiting.push_front(submission));
        if callers.is_empty() {
            queue.senders -= 1;
            return None;
        }
        Some((terms, batch, callers))
    }
}
