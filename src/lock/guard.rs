//! What a caller has while it holds locks.

use super::hold::{Hold, Holds};
use crate::time::Moment;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// Proof of holding one or more locks. It renews itself, and dropping it releases them.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    holds: Holds,
    /// Made when it is first asked for.
    cancellation: OnceLock<CancellationToken>,
}

/// What [`Guard::release`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    /// The lock is free.
    Released,
    /// The same [`Holder`](crate::Holder) has another guard for it.
    StillHeld,
    /// The store did not confirm the release. The lock is free when its lease expires.
    Unconfirmed,
    /// The lease had run out, so another may have held the lock meanwhile.
    AlreadyLost,
}

impl Guard {
    pub(super) fn new(holds: Holds) -> Guard {
        Guard { holds, cancellation: OnceLock::new() }
    }

    /// Greater than the token of every earlier holder of these names.
    pub fn fencing_token(&self) -> i64 {
        self.holds.iter().map(|hold| hold.token).max().unwrap_or_default()
    }

    /// How long the lock is certain to be held, even if no renewal gets through.
    pub fn remaining(&self) -> Duration {
        self.limits().1.since(self.holds[0].trust.session.host.now())
    }

    /// Fires before the lock can be lost, when it has been held for its maximum, and when this guard
    /// is released or dropped.
    pub fn cancellation(&self) -> &CancellationToken {
        self.cancellation.get_or_init(|| {
            let cancellation = self.holds[0].trust.cancellation.child_token();
            self.holds[1..].iter().for_each(|hold| hold.also_cancel(&cancellation));
            cancellation
        })
    }

    /// How many guards of one [`Holder`](crate::Holder) share the lock, this one included.
    pub fn count(&self) -> usize {
        self.holds.iter().map(Arc::strong_count).min().unwrap_or_default()
    }

    /// Releases, and waits to learn what came of it.
    pub async fn release(mut self) -> Release {
        self.cancellation.get().inspect(|token| token.cancel());
        let release = async |hold: Arc<Hold>| {
            let is_lost = hold.is_lost();
            match Arc::into_inner(hold) {
                Some(hold) => hold.release().await,
                None if is_lost => Release::AlreadyLost,
                None => Release::StillHeld,
            }
        };
        let mut worst = Release::Released;
        for hold in std::mem::take(&mut self.holds) {
            worst = worst.max(release(hold).await);
        }
        worst
    }

    /// When work should stop, and when it must have.
    pub(crate) fn limits(&self) -> (Moment, Moment) {
        let limits = self.holds.iter().map(|hold| *hold.trust.limits.lock().unwrap());
        limits.fold((Moment::NEVER, Moment::NEVER), |(stop_at, kill_at), hold| {
            (stop_at.min(hold.0), kill_at.min(hold.1))
        })
    }

    /// Completes when the limits may have changed.
    #[cfg(feature = "cli")]
    pub(crate) async fn changed(&self) {
        self.holds[0].trust.changed.notified().await;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.cancellation.get().inspect(|token| token.cancel());
    }
}

impl std::fmt::Debug for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Guard")
            .field("fencing_token", &self.fencing_token())
            .finish_non_exhaustive()
    }
}
