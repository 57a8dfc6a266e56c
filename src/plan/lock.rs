//! Named locks: taken all or none, and in turn.

use super::{Draft, expiry};
use crate::model::{Held, Record, Waiter};
use crate::time::Time;
use std::time::Duration;
use uuid::Uuid;

/// A waiter that has not asked again for this long loses its place.
pub const WAITER_LIFE: Duration = Duration::from_secs(3);
/// Later waiters only read, so that a crowd cannot keep the holder from renewing.
const LONGEST_LINE: usize = 32;

/// Why locks cannot be taken now.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocked {
    /// The index of a lock that is not free.
    pub lock: usize,
    /// The node that holds it, or `None` if it is promised to an earlier waiter.
    pub holder: Option<String>,
    pub waiters_ahead: usize,
}

/// Who is asking. All locks order their waiters by this, so waiters never block each other in a ring.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub since: Time,
    pub id: u64,
}

pub fn check(locks: &[Draft], turn: Turn, now: Time, steady_since: Time) -> Result<(), Blocked> {
    for (lock, draft) in locks.iter().enumerate() {
        let holder = draft.record.lease.as_ref().filter(|lease| now < expiry(lease, steady_since));
        let waiting = draft.record.waiters.iter().filter(|waiter| is_waiting(waiter, now));
        let ahead = |waiter: &&Waiter| {
            waiter.id != turn.id && (waiter.since, waiter.id) < (turn.since, turn.id)
        };
        let waiters_ahead = waiting.filter(ahead).count();
        if holder.is_some() || waiters_ahead > 0 {
            return Err(Blocked {
                lock,
                holder: holder.map(|lease| lease.node.clone()),
                waiters_ahead,
            });
        }
    }
    Ok(())
}

fn is_waiting(waiter: &Waiter, now: Time) -> bool {
    // The upper bound drops waiters from before the clock went back.
    now < waiter.until && waiter.until < now + WAITER_LIFE * 2
}

pub fn take(locks: &mut [Draft], turn: Turn, lease: &Held) {
    leave_line(locks, turn, lease.since);
    for draft in locks {
        draft.record.lease = Some(lease.clone());
        draft.grants = true;
    }
}

/// Joins each lock's line, or keeps the place there.
pub fn stand_in_line(locks: &mut [Draft], turn: Turn, now: Time) {
    for waiters in locks.iter_mut().map(|draft| &mut draft.record.waiters) {
        let mine = waiters.iter().find(|waiter| waiter.id == turn.id && is_waiting(waiter, now));
        let in_line = waiters.iter().filter(|waiter| is_waiting(waiter, now)).count();
        if mine.map_or(in_line < LONGEST_LINE, |waiter| waiter.until < now + WAITER_LIFE / 2) {
            waiters.retain(|waiter| waiter.id != turn.id && is_waiting(waiter, now));
            waiters.push(Waiter { since: turn.since, id: turn.id, until: now + WAITER_LIFE });
            waiters.sort();
        }
    }
}

pub fn leave_line(locks: &mut [Draft], turn: Turn, now: Time) {
    for draft in locks {
        draft.record.waiters.retain(|waiter| waiter.id != turn.id && is_waiting(waiter, now));
    }
}

/// Frees the locks that `owner` holds, and says whether that was all of them.
pub fn release(locks: &mut [Draft], owner: Uuid) -> bool {
    let mut all = true;
    for draft in locks {
        all &= draft.record.lease.take_if(|lease| lease.owner == owner).is_some();
    }
    all
}

/// Whether a lock's record was left behind by a holder or waiter that died.
pub fn is_abandoned(record: &Record, now: Time, steady_since: Time) -> bool {
    record.lease.as_ref().is_none_or(|lease| now >= expiry(lease, steady_since))
        && !record.waiters.iter().any(|waiter| is_waiting(waiter, now))
}
