//! The one record of a job or lock, which outlives its leases.
//!
//! Field order is the stored format: any change here needs a new [`super::FORMAT`]. Of a lock, only
//! `lease` and `waiters` are stored.

use super::{Cohort, Entry, Outcome, Stamp};
use crate::time::Time;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Duration;
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The last fencing token. It is stored in a header, since a grant's token is only known
    /// once the store has stamped the write.
    #[serde(skip)]
    pub token: Stamp,
    pub lease: Option<Held>,
    /// The newest tick that is claimed, owed or accounted for.
    pub cursor: Time,
    /// The schedule in force, as `Schedule::text` writes it.
    pub schedule: String,
    /// How long after each tick the job is due, for those who read the record without the job list.
    pub delay: Duration,
    /// Who lists this job. Versions are in the order in which they gained their first node.
    pub carriers: Vec<Carrier>,
    pub owed: Vec<Owed>,
    /// The numbers of the history entries that are kept.
    pub history: Range<u64>,
    /// How many attempts were ever granted.
    pub attempts: u64,
    pub summary: Summary,
    /// Those waiting for a lock, longest first.
    pub waiters: Vec<Waiter>,
    pub lapsed: Option<Box<Lapsed>>,
    pub paused: Option<Box<Pause>>,
    pub streak: Option<Box<Streak>>,
    /// The bounds, the first exclusive, of the last long run of missed ticks.
    pub passed_over: Option<(Time, Time)>,
    /// The bounds, the first exclusive, of ticks used up while the store's clock was ahead.
    pub spent: Option<(Time, Time)>,
    /// The bounds, the first exclusive, of ticks whose outcomes the store lost, until a node has
    /// recorded that.
    pub lost: Option<(Time, Time)>,
    /// The first cursor, for as long as a survivor of a wipe may yet bring an older copy.
    pub born: Option<Time>,
    /// Set if the store forgot while no surviving node listed the job.
    pub doubt_until: Option<Time>,
    /// The boot for which an `@reboot` job was last owed.
    pub boot: u64,
    /// Signals on their way to other jobs, stored in the same write as the outcome they report.
    pub outbox: Vec<(String, Signal)>,
    /// What each dependant was last sent, to send again if the store forgets.
    pub relayed: Vec<(String, Signal)>,
    pub inbox: Vec<Signal>,
    pub upstream: Option<Box<Upstream>>,
    pub alarm: Option<Box<Alarm>>,
    /// What operators did last, oldest first.
    pub actions: Vec<Acted>,
    /// Owed attempts that an operator has cancelled, until a node records them.
    pub withdrawn: Vec<(Owed, String)>,
    /// Since when no live node has been seen to list the job.
    pub unlisted_since: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub owner: Uuid,
    pub node: String,
    pub since: Time,
    pub expires: Time,
    pub length: Duration,
    pub work: Work,
    /// Who asked for the attempt to be cancelled.
    pub cancelled_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carrier {
    pub cohort: Cohort,
    /// The fingerprint of its version of the schedule.
    pub schedule: u64,
    /// Its nodes have the handler and the labels that the job needs.
    pub able: bool,
}

/// One attempt of one tick.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub tick: Time,
    pub attempt: u32,
    pub failures: u32,
    pub takeovers: u32,
    /// The operator who asked for it.
    pub requested_by: Option<String>,
    /// The alert to deliver, if the job is an alert channel.
    pub message: Option<String>,
}

impl Work {
    pub fn first(tick: Time) -> Work {
        Work { tick, attempt: 1, ..Work::default() }
    }
}

/// An attempt that is still to be started: a retry, a takeover, a tick given back or queued, a
/// trigger or a backfill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owed {
    pub work: Work,
    pub not_before: Time,
    /// The same is owed for each later tick of this schedule, up to this one.
    pub through: Option<(Time, String)>,
}

impl Owed {
    pub fn last_tick(&self) -> Time {
        self.through.as_ref().map_or(self.work.tick, |(last, _)| *last)
    }
}

impl Record {
    /// The work that is held or owed, each with the last tick that it stands for.
    pub fn pending(&self) -> impl Iterator<Item = (&Work, Time)> {
        let held = self.lease.iter().map(|held| (&held.work, held.work.tick));
        held.chain(self.owed.iter().map(|owed| (&owed.work, owed.last_tick())))
    }
}

/// Enough of the history for a status line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The last 16 outcomes, four bits each, newest lowest.
    recent: u64,
    pub last_tick: Time,
    pub last_finished: Time,
    pub last_success: Option<Time>,
    /// The newest tick that ended badly, until it or a later one has succeeded.
    pub failed_tick: Option<Time>,
}

impl Summary {
    pub fn push(&mut self, outcome: Outcome) {
        self.recent = self.recent << 4 | (outcome as u64 + 1);
    }

    pub fn pop(&mut self) {
        self.recent >>= 4;
    }

    /// Newest first.
    pub fn recent(&self) -> impl Iterator<Item = Outcome> {
        let code = |age: u64| (self.recent >> (age * 4) & 0xf) as usize;
        (0..16).map_while(move |age| Outcome::ALL.get(code(age).checked_sub(1)?).copied())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Waiter {
    pub since: Time,
    pub id: u64,
    pub until: Time,
}

/// The last lease that expired, kept so that its owner can still say what really happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lapsed {
    pub lease: Held,
    pub token: Stamp,
    pub entry: u64,
    pub takeover: Option<Work>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub by: String,
    pub reason: Option<String>,
    pub since: Time,
    /// It was paused with all others, and not for a reason of its own.
    pub with_all: bool,
}

/// The newest history entry, while it is one that further unstarted ticks may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Streak {
    pub first: Time,
    pub count: u64,
    pub outcome: Outcome,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Signal {
    /// A final entry of a job that the receiver runs `after`.
    Ended {
        job: String,
        entry: Box<Entry>,
    },
    Alert {
        message: String,
        at: Time,
    },
}

/// What a job with `after` knows of the jobs that it names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    /// The newest ticks that it has heard of, in order.
    pub ticks: Vec<UpstreamTick>,
    /// Ticks up to this one have been dropped from `ticks`.
    pub forgotten: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UpstreamTick {
    pub tick: Time,
    pub succeeded: Vec<String>,
    pub skipped: bool,
    pub released: bool,
}

/// What has been said about a job's health, so that a flapping one is not reported each time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alarm {
    /// The last alert told of trouble, not of recovery.
    pub raised: bool,
    /// Rises with each skipped tick and falls with each success.
    pub skip_pressure: u64,
    /// Each alert moves this on by a fixed step; none is sent while it is too far ahead.
    pub budget_at: Time,
    /// Alerts held back since the last one sent.
    pub withheld: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Acted {
    pub at: Time,
    pub by: String,
    pub what: String,
    /// It paused or resumed the job.
    pub sets_pause: bool,
}
