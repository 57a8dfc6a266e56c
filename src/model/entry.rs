//! One line of a job's history.

use super::Stamp;
use crate::time::Time;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// How a tick or an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The job reported success.
    Succeeded,
    /// The job reported failure, or could not be started.
    Failed,
    /// The attempt passed its `timeout`.
    TimedOut,
    /// An operator or `overlap = "replace"` ended the attempt.
    Cancelled,
    /// The lease was lost or the node stopped: the work may or may not have been done.
    Interrupted,
    /// The tick was left out on purpose.
    Skipped,
    /// No node started the tick in time.
    Missed,
}

impl Outcome {
    pub(crate) const ALL: [Outcome; 7] = [
        Outcome::Succeeded,
        Outcome::Failed,
        Outcome::TimedOut,
        Outcome::Cancelled,
        Outcome::Interrupted,
        Outcome::Skipped,
        Outcome::Missed,
    ];

    /// The name used in history, logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Outcome::Succeeded => "succeeded",
            Outcome::Failed => "failed",
            Outcome::TimedOut => "timed_out",
            Outcome::Cancelled => "cancelled",
            Outcome::Interrupted => "interrupted",
            Outcome::Skipped => "skipped",
            Outcome::Missed => "missed",
        }
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub tick: Time,
    pub outcome: Outcome,
    pub finished_at: Time,
    pub reason: Option<String>,
    /// For ticks that never started: how many in a row, and the last of them.
    pub run_of: Option<(u64, Time)>,
    pub attempt: Option<Attempted>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempted {
    pub attempt: u32,
    pub node: String,
    pub owner: Uuid,
    pub token: Stamp,
    pub started_at: Time,
    pub exit_code: Option<i32>,
    pub requested_by: Option<String>,
    /// Another attempt of this tick was owed when this one ended.
    pub owed_again: bool,
}

impl Entry {
    pub fn count(&self) -> u64 {
        self.run_of.map_or(1, |(count, _)| count)
    }

    pub fn last_tick(&self) -> Time {
        self.run_of.map_or(self.tick, |(_, last)| last)
    }

    pub fn is_final(&self) -> bool {
        self.attempt.as_ref().is_none_or(|attempt| !attempt.owed_again)
    }
}
