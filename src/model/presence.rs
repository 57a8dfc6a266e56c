//! What nodes tell each other through the store.

use super::Stamp;
use crate::time::Time;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use uuid::Uuid;

/// A node that has not rewritten its presence for this long counts as gone.
pub const PRESENCE_LIFE: Duration = Duration::from_secs(4);

/// Names the nodes that have carried one job list without a break.
pub type Cohort = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    #[default]
    Running,
    Draining,
    Left,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub id: Uuid,
    pub name: String,
    pub release: String,
    pub labels: Vec<String>,
    pub state: NodeState,
    /// It has listed itself in the records of its jobs.
    pub is_ready: bool,
    pub started_at: Time,
    pub written_at: Time,
    /// A hash of the node's job list.
    pub job_list: u64,
    pub cohort: Cohort,
    pub jobs: u64,
    pub running: u64,
    pub longest_lease: Duration,
    /// The node has read every announcement up to this stamp.
    pub heard: Stamp,
    /// The epoch in which the node has written back all that it knew.
    pub reported: Stamp,
    /// Set while a node that could claim in an earlier epoch waits for the verdict on a new one.
    pub testimony: Option<Testimony>,
}

impl Presence {
    pub fn is_live(&self, now: Time) -> bool {
        // Written in the future means that the store's clock has since gone back.
        self.state != NodeState::Left
            && now < self.written_at + PRESENCE_LIFE
            && self.written_at < now + PRESENCE_LIFE
    }
}

/// What a node knew of the others when the store forgot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Testimony {
    /// The last stamp that it saw in the old epoch.
    pub heard: Stamp,
    pub live: Vec<Uuid>,
    pub longest_lease: Duration,
    /// No node that it knew to be gone can have claimed after this stamp.
    pub departed_until: Stamp,
    pub doubt_until: Time,
    /// It can speak only for the jobs that this cohort lists.
    pub cohort: Cohort,
}

/// Opens an epoch for claims.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub epoch: Stamp,
    /// Whatever was due by this time and is still open may have run without a trace.
    pub doubt_until: Time,
    /// The cohorts of the survivors, if anything can have been lost. A job that none of them lists
    /// is in doubt until the epoch began.
    pub vouching: Option<Vec<Cohort>>,
}
