//! What operators see and do, for the command line and the web alike. It needs only the store.

mod act;
pub mod doctor;
mod history;
mod status;

pub use act::PastTick;
pub use history::HistoryRow;
pub use status::{JobStatus, NodeStatus, State, Status};

use crate::config::{ConfigError, Target, suggest};
use crate::host::Machine;
use crate::lease::{Known, Session};
use crate::model::{Key, Record, key};
use crate::schedule::Schedule;
use crate::store::{Look, Sight, StoreError};
use crate::time::Time;
use std::sync::Arc;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Operator {
    pub target: Target,
    session: Arc<Session>,
}

#[derive(Debug, thiserror::Error)]
pub enum OpsError {
    #[error("{0}")]
    Store(#[from] StoreError),
    #[error("{0}")]
    NoSuchJob(String),
    /// The request makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit the job's present state.
    #[error("{0}")]
    Refused(String),
}

pub type Result<T> = std::result::Result<T, OpsError>;

/// A job's record as it was read. A job that runs on each node has one for each.
#[derive(Clone)]
pub struct Found {
    known: Known,
    pub record: Record,
    pub read_at: Time,
}

impl Found {
    /// A job that no node has stored yet.
    pub fn unstored(name: &str) -> Found {
        Found {
            known: Known::absent(key::job(name, None)),
            record: Record::default(),
            read_at: Time::default(),
        }
    }

    pub fn name(&self) -> &str {
        key::job_parts(&self.known.key).map_or("", |(name, _)| name)
    }

    pub fn host(&self) -> Option<&str> {
        key::job_parts(&self.known.key)?.1
    }

    pub fn schedule(&self) -> Result<Schedule> {
        Schedule::from_text(&self.record.schedule).map_err(|_| {
            OpsError::Refused(
                "no node has carried this job yet; on a new Redis they wait one lease first".into(),
            )
        })
    }
}

/// For what makes sense for one record only.
pub fn only(jobs: &[Found]) -> Result<&Found> {
    match jobs {
        [job] => Ok(job),
        _ => {
            let hosts = jobs.iter().filter_map(Found::host).collect::<Vec<_>>().join(", ");
            Err(OpsError::Invalid(format!(
                "this job runs on each node; pick one of {hosts} with --node"
            )))
        }
    }
}

impl Operator {
    /// Must be called inside a Tokio runtime.
    pub fn open(target: Target) -> std::result::Result<Operator, ConfigError> {
        let session = target.open(Arc::new(Machine::new(tokio::runtime::Handle::current())))?;
        Ok(Operator { target, session })
    }

    async fn look(&self, look: Look) -> Result<Sight> {
        let sight = tokio::time::timeout(PATIENCE, self.session.store.look(&look)).await;
        Ok(sight
            .unwrap_or_else(|_| Err(StoreError::Unavailable("the store did not answer".into())))?)
    }

    async fn records(&self, look: Look) -> Result<Vec<Found>> {
        let Sight { now, mut rows } = self.look(look).await?;
        rows.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        let knowns = rows.into_iter().map(|(key, row)| Known::from_row(key, row));
        knowns.map(|known| Ok(Found { record: known.record()?, known, read_at: now })).collect()
    }

    pub async fn stored(&self, keys: Vec<Key>) -> Result<Vec<Found>> {
        self.records(Look::Records(keys)).await
    }

    /// Every job in the store, by name.
    pub async fn all(&self) -> Result<Vec<Found>> {
        self.records(Look::RecordsStartingWith(key::JOB.into())).await
    }

    /// The records of one job: at least one.
    pub async fn find(&self, name: &str) -> Result<Vec<Found>> {
        let found = self.stored(vec![key::job(name, None)]).await?;
        if found.iter().any(|found| found.record.unlisted_since.is_none()) {
            return Ok(found);
        }
        let all = self.all().await?;
        let hint = suggest(name, all.iter().map(Found::name)).unwrap_or_default();
        let missing = || {
            OpsError::NoSuchJob(format!(
                "the namespace `{}` has no job `{name}`{hint}",
                self.target.namespace
            ))
        };
        Some(all.into_iter().filter(|found| found.name() == name).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
            .ok_or_else(missing)
    }

    pub async fn reread(&self, job: &Found) -> Result<Found> {
        Ok(self
            .stored(vec![job.known.key.clone()])
            .await?
            .pop()
            .unwrap_or_else(|| Found::unstored(job.name())))
    }
}
