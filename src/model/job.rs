//! A validated job, as a node carries it.

use super::{KeyTemplate, Redactor, Secret, Stamp, Work};
use crate::schedule::Schedule;
use crate::time::Time;
use futures_util::future::BoxFuture;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

pub struct JobDef {
    pub name: Arc<str>,
    pub schedule: Arc<Schedule>,
    pub action: Action,
    /// Shared by jobs with equal settings.
    pub policy: Arc<Policy>,
    /// How long after each tick the job is due.
    pub delay: Duration,
    pub links: Option<Box<Links>>,
}

/// A job's ties to other jobs.
#[derive(Default)]
pub struct Links {
    pub after: Vec<String>,
    /// The distinct schedules from which the ticks of `after` come.
    pub roots: Vec<Arc<Schedule>>,
    pub dependants: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub lease: Duration,
    pub min_remaining: Duration,
    pub timeout: Option<Duration>,
    /// The time between SIGTERM and SIGKILL, where the lease leaves that much.
    pub kill_after: Duration,
    pub retries: u32,
    pub backoff: Duration,
    pub idempotent: bool,
    pub idempotency_key: KeyTemplate,
    pub overlap: Overlap,
    pub catch_up: CatchUp,
    pub catch_up_window: Duration,
    pub history: u64,
    /// Starts and successes are not logged.
    pub quiet: bool,
    pub scope: Scope,
    pub locks: Vec<String>,
    pub requires: Vec<String>,
    /// The names of the jobs that deliver this job's alerts.
    pub alert_channels: Vec<String>,
    /// Where what the job prints is mailed: the channel's job, the recipients, and whether only
    /// failures count.
    pub mail_output: Option<(String, String, bool)>,
    /// A Healthchecks-style address to tell of each start, success and failure.
    pub ping: Option<Secret>,
}

/// What happens to a tick that comes during an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// It is recorded as skipped.
    Skip,
    /// It runs when the attempt has ended.
    Queue,
    /// It cancels the attempt, and then runs.
    Replace,
}

/// What happens to ticks that no node started within a minute, or before the next tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CatchUp {
    /// The newest runs; the others are recorded as missed.
    Latest,
    /// All run, in order.
    All,
    /// All are recorded as missed.
    None,
}

/// Among whom a tick runs once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Once in the cluster.
    Cluster,
    /// Once on each node.
    Node,
}

#[derive(Clone)]
pub enum Action {
    Command(Arc<Command>),
    Http(Arc<HttpRequest>),
    Function(Function),
    /// Names a handler that this program has not registered.
    Missing(Arc<str>),
}

#[derive(Clone, Debug, Default)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: Vec<(String, Secret)>,
    /// `None` is the home folder of the user that it runs as.
    pub workdir: Option<PathBuf>,
    pub user: Option<String>,
    pub stdin: Option<String>,
    pub redactor: Redactor,
}

#[derive(Clone, Debug, Default)]
pub struct HttpRequest {
    pub url: Secret,
    pub method: String,
    pub headers: Vec<(String, Secret)>,
    pub body: Option<Secret>,
    /// Empty means any 2xx.
    pub accept_status: Vec<u16>,
    pub ca_pem: Option<Vec<u8>>,
    pub redactor: Redactor,
}

/// What a Rust handler returns. An error fails the attempt.
pub type HandlerResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

pub type Function = Arc<dyn Fn(Context) -> BoxFuture<'static, HandlerResult> + Send + Sync>;

/// The error for a handler to return when its resource refused the fencing token. The attempt is
/// recorded as failed, is not retried, and is counted in `solocron_fenced_total`.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("refused by the fence: a newer attempt holds this job")]
pub struct Fenced;

#[derive(Debug)]
pub struct Identity {
    pub namespace: String,
    pub node: String,
    /// What jobs with `scope = "node"` run once for. Unlike `node`, it survives a restart.
    pub host: String,
}

/// An attempt that a node may start.
#[derive(Clone)]
pub struct Grant {
    pub identity: Arc<Identity>,
    pub job: Arc<JobDef>,
    pub work: Work,
    pub token: Stamp,
}

/// What a Rust handler knows about its attempt.
#[derive(Clone)]
pub struct Context {
    pub(crate) grant: Grant,
    pub(crate) cancellation: CancellationToken,
}

impl Context {
    /// The job's name.
    pub fn job(&self) -> &str {
        &self.grant.job.name
    }

    /// The scheduled time, whenever the attempt runs.
    pub fn tick(&self) -> jiff::Timestamp {
        self.grant.work.tick.timestamp()
    }

    /// The tick's date in the job's zone.
    pub fn date(&self) -> jiff::civil::Date {
        self.grant.job.schedule.date_of(self.grant.work.tick)
    }

    /// Counts the attempts of this tick, from 1.
    pub fn attempt(&self) -> u32 {
        self.grant.work.attempt
    }

    /// The same for every attempt of this tick, on any node.
    pub fn idempotency_key(&self) -> String {
        let Identity { namespace, host, .. } = &*self.grant.identity;
        self.grant.job.policy.idempotency_key.render(
            namespace,
            host,
            &self.grant.job,
            self.grant.work.tick,
        )
    }

    /// Greater than that of every earlier attempt of this job.
    pub fn fencing_token(&self) -> i64 {
        self.grant.token
    }

    /// The name of the node that runs the attempt.
    pub fn node(&self) -> &str {
        &self.grant.identity.node
    }

    /// Fires when the attempt must end. The handler's future is dropped soon after.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }
}

impl JobDef {
    pub fn after(&self) -> &[String] {
        self.links.as_ref().map_or(&[], |links| &links.after)
    }

    pub fn dependants(&self) -> &[String] {
        self.links.as_ref().map_or(&[], |links| &links.dependants)
    }

    /// The newest tick time that is due at `now`.
    pub fn horizon(&self, now: Time) -> Time {
        now - self.delay
    }

    /// Why a node with these labels cannot run the job.
    pub fn obstacle(&self, labels: &[String]) -> Option<String> {
        if let Action::Missing(handler) = &self.action {
            return Some(format!("this program has no handler `{handler}`"));
        }
        let lacking = self.policy.requires.iter().find(|label| !labels.contains(label))?;
        Some(format!("this node lacks the label `{lacking}`"))
    }
}

/// Names of the jobs that solocron adds to deliver alerts start with this.
pub const ALERT_CHANNEL: &str = "@alerts/";
