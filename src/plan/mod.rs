//! Policy: what is due, missed, skipped, retried, in doubt. Pure, and the same for every store.
//!
//! Each function edits a [`Draft`] of one record. The caller writes it back on the condition that
//! the record has not changed meanwhile, so every decision here is atomic.

mod admit;
mod advance;
pub mod alarm;
mod draft;
mod finish;
pub mod lock;
pub mod merge;
pub mod operate;
pub mod recovery;
mod upstream;
pub mod versions;

pub use advance::{advance, grant, next_wake};
pub use draft::Draft;
pub use finish::{Ending, Settled, finish, give_back, reap_unlisted};

use crate::model::{Cohort, Held};
use crate::time::Time;

/// A record holds at most this many owed attempts or runs of them.
pub const MOST_OWED: usize = 256;

/// What the deciding node knows beyond the record.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub now: Time,
    /// Since when this node has watched the store's clock run without a jump.
    pub steady_since: Time,
    pub doubt_until: Time,
    /// When the epoch began and who lived through that, if anything can have been lost.
    pub vouching: Option<(Time, &'a [Cohort])>,
    /// When this node began to carry its job list. A new job's first tick is the next after it.
    pub carried_since: Time,
    pub cohort: Cohort,
    /// The cohorts with a live node that is not draining.
    pub live_cohorts: &'a [Cohort],
    /// This node has the job's handler and labels.
    pub able: bool,
    /// Identifies this boot of the host, and is never 0.
    pub boot: u64,
}

/// When others may treat a lease as expired.
///
/// A clock that jumped ahead ends leases that their holders still trust, so a whole lease must also
/// have passed since the last jump, or since this node first saw the clock.
pub fn expiry(lease: &Held, steady_since: Time) -> Time {
    lease.expires.max(steady_since + lease.length)
}
