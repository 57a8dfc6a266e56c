//! How jobs and nodes stand now.

use super::{Found, HistoryRow, Operator, Result};
use crate::model::{self, Carrier, Cohort, Key, NodeState, Outcome, Presence, Stamp, key};
use crate::schedule::Schedule;
use crate::store::Look;
use crate::time::Time;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::Duration;

/// Work that has been due for this long, and is neither running nor paused, is overdue.
const OVERDUE_AFTER: Duration = Duration::from_secs(60);

/// The first that applies, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running,
    /// Nodes are alive, and none of them lists the job.
    Removed,
    Paused,
    /// No live node can run it.
    NoNode,
    Overdue,
    /// An attempt is owed.
    Waiting,
    Failing,
    Ok,
}

impl State {
    pub fn label(self) -> &'static str {
        ["running", "removed", "paused", "no node", "overdue", "waiting", "failing", "ok"]
            [self as usize]
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct JobStatus {
    pub name: String,
    /// For a job that runs on each node: which one.
    pub host: Option<String>,
    pub schedule: String,
    pub timezone: String,
    pub state: State,
    pub next: Option<Timestamp>,
    pub last_outcome: Option<Outcome>,
    pub last_tick: Option<Timestamp>,
    pub last_finished_at: Option<Timestamp>,
    pub last_success_at: Option<Timestamp>,
    /// Newest first.
    pub recent: Vec<Outcome>,
    pub running: Option<RunningAttempt>,
    pub paused: Option<Paused>,
    pub overdue: bool,
    /// A tick ended badly, and neither it nor a later one has succeeded since.
    pub failing: bool,
    /// How many attempts are owed.
    pub waiting: u64,
    /// Live nodes carry different schedules for it.
    pub nodes_disagree: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct RunningAttempt {
    pub node: String,
    pub tick: Timestamp,
    pub attempt: u32,
    pub fencing_token: Stamp,
    pub started_at: Timestamp,
    pub lease_expires_at: Timestamp,
}

#[derive(Clone, Debug, Serialize)]
pub struct Paused {
    pub by: String,
    pub reason: Option<String>,
    pub since: Timestamp,
}

#[derive(Clone, Debug, Serialize)]
pub struct NodeStatus {
    pub name: String,
    /// `starting`, `running`, `draining`, `left` or `lost`.
    pub state: &'static str,
    pub alive: bool,
    pub version: String,
    pub labels: Vec<String>,
    pub jobs: u64,
    /// Equal for nodes that carry the same jobs and schedules.
    pub job_list: String,
    pub running: u64,
    pub started_at: Timestamp,
    pub last_seen_at: Timestamp,
    #[serde(skip)]
    cohort: Cohort,
}

pub struct Status {
    pub now: Time,
    pub jobs: Vec<JobStatus>,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Debug, Serialize)]
pub struct JobDetail {
    pub now: Timestamp,
    /// One for each node if the job runs on each.
    pub records: Vec<JobStatus>,
    pub description: String,
    pub upcoming: Vec<Timestamp>,
    pub actions: Vec<ActionRow>,
    pub history: Vec<HistoryRow>,
}

#[derive(Debug, Serialize)]
pub struct ActionRow {
    pub at: Timestamp,
    pub by: String,
    pub what: String,
}

impl Operator {
    /// The live nodes first.
    pub async fn nodes(&self) -> Result<(Time, Vec<NodeStatus>)> {
        let sight = self.look(Look::RecordsStartingWith(key::NODE.into())).await?;
        let presences =
            sight.rows.iter().filter_map(|(_, row)| model::decode::<Presence>(&row.body));
        let mut nodes: Vec<_> =
            presences.map(|presence| node_status(presence, sight.now)).collect();
        nodes.sort_by(|a, b| {
            (!a.alive, &a.name, b.started_at).cmp(&(!b.alive, &b.name, a.started_at))
        });
        Ok((sight.now, nodes))
    }

    pub async fn status(&self, jobs: &[Found]) -> Result<Status> {
        let (now, nodes) = self.nodes().await?;
        let mut schedules: HashMap<&str, Option<Schedule>> = HashMap::new();
        let statuses = jobs.iter().map(|job| {
            let schedule =
                schedules.entry(&job.record.schedule).or_insert_with(|| job.schedule().ok());
            job_status(job, schedule.as_ref(), &nodes, now)
        });
        Ok(Status { now, jobs: statuses.collect(), nodes })
    }

    pub async fn status_of(&self, keys: Vec<Key>) -> Result<Status> {
        self.status(&self.stored(keys).await?).await
    }

    /// Why an attempt that is owed now would not start.
    pub async fn obstacle(&self, name: &str) -> Result<Option<&'static str>> {
        let (jobs, (_, nodes)) = (self.find(name).await?, self.nodes().await?);
        Ok(if !nodes.iter().any(|node| node.alive) {
            Some("no node is alive; this takes effect when one starts")
        } else {
            (!is_starting(&nodes) && !jobs.iter().any(|job| can_run(job, &nodes)))
                .then_some("no live node can run this job; this takes effect when one can")
        })
    }

    /// Of a job that runs on each node, the records whose node is alive, if any is.
    pub async fn carried(&self, jobs: Vec<Found>) -> Result<Vec<Found>> {
        let (_, nodes) = self.nodes().await?;
        let any_can = jobs.iter().any(|job| can_run(job, &nodes));
        Ok(jobs.into_iter().filter(|job| !any_can || can_run(job, &nodes)).collect())
    }

    pub async fn detail(&self, jobs: &[Found], entries: u64) -> Result<JobDetail> {
        let (status, schedule) = (self.status(jobs).await?, jobs[0].schedule().ok());
        let upcoming =
            schedule.iter().flat_map(|schedule| schedule.ticks_after(status.now)).take(5);
        let actions = jobs[0].record.actions.iter().rev();
        Ok(JobDetail {
            now: status.now.timestamp(),
            records: status.jobs,
            description: schedule.as_ref().map(Schedule::describe).unwrap_or_default(),
            upcoming: upcoming.map(Time::timestamp).collect(),
            actions: actions
                .map(|acted| ActionRow {
                    at: acted.at.timestamp(),
                    by: acted.by.clone(),
                    what: acted.what.clone(),
                })
                .collect(),
            history: self.history(jobs, entries).await?,
        })
    }
}

fn live_carriers<'a>(job: &'a Found, nodes: &[NodeStatus]) -> impl Iterator<Item = &'a Carrier> {
    job.record
        .carriers
        .iter()
        .filter(|carrier| nodes.iter().any(|node| node.alive && node.cohort == carrier.cohort))
}

/// Until a node is ready, the records do not say which jobs it can run.
fn is_starting(nodes: &[NodeStatus]) -> bool {
    nodes.iter().any(|node| node.state == "starting")
}

fn can_run(job: &Found, nodes: &[NodeStatus]) -> bool {
    live_carriers(job, nodes).any(|carrier| carrier.able)
}

fn node_status(presence: Presence, now: Time) -> NodeStatus {
    let alive = presence.is_live(now);
    NodeStatus {
        state: match presence.state {
            NodeState::Left => "left",
            _ if !alive => "lost",
            NodeState::Running if !presence.is_ready => "starting",
            NodeState::Running => "running",
            NodeState::Draining => "draining",
        },
        alive,
        name: presence.name,
        version: presence.release,
        labels: presence.labels,
        jobs: presence.jobs,
        job_list: format!("{:08x}", presence.job_list as u32),
        running: presence.running,
        started_at: presence.started_at.timestamp(),
        last_seen_at: presence.written_at.timestamp(),
        cohort: presence.cohort,
    }
}

fn job_status(
    job: &Found,
    schedule: Option<&Schedule>,
    nodes: &[NodeStatus],
    now: Time,
) -> JobStatus {
    let record = &job.record;
    let carriers: Vec<_> = live_carriers(job, nodes).collect();
    let due_after = |time: Time| schedule?.next_after(time).map(|tick| tick + record.delay);
    let lease = record.lease.as_ref().filter(|lease| now < lease.expires);
    let oldest_due =
        record.owed.iter().map(|owed| owed.not_before).chain(due_after(record.cursor)).min();
    let overdue = lease.is_none()
        && record.paused.is_none()
        && oldest_due.is_some_and(|due| due + OVERDUE_AFTER < now);
    let recent: Vec<Outcome> = record.summary.recent().collect();
    let failing = record.summary.failed_tick.is_some();
    let state = match () {
        () if lease.is_some() => State::Running,
        () if carriers.is_empty() && nodes.iter().any(|node| node.alive) && !is_starting(nodes) => {
            State::Removed
        }
        () if record.paused.is_some() => State::Paused,
        () if !can_run(job, nodes) => State::NoNode,
        () if overdue => State::Overdue,
        () if !record.owed.is_empty() => State::Waiting,
        () if failing => State::Failing,
        () => State::Ok,
    };
    let has_history = !recent.is_empty();
    JobStatus {
        name: job.name().into(),
        host: job.host().map(String::from),
        schedule: schedule.map(Schedule::expression).unwrap_or_default(),
        timezone: schedule.map_or("UTC", Schedule::zone_name).into(),
        state,
        next: due_after(record.cursor.max(now - record.delay))
            .filter(|_| state != State::Removed)
            .map(Time::timestamp),
        last_outcome: recent.first().copied(),
        last_tick: has_history.then(|| record.summary.last_tick.timestamp()),
        last_finished_at: has_history.then(|| record.summary.last_finished.timestamp()),
        last_success_at: record.summary.last_success.map(Time::timestamp),
        recent,
        running: lease.map(|lease| RunningAttempt {
            node: lease.node.clone(),
            tick: lease.work.tick.timestamp(),
            attempt: lease.work.attempt,
            fencing_token: record.token,
            started_at: lease.since.timestamp(),
            lease_expires_at: lease.expires.timestamp(),
        }),
        paused: record.paused.as_ref().map(|pause| Paused {
            by: pause.by.clone(),
            reason: pause.reason.clone(),
            since: pause.since.timestamp(),
        }),
        overdue: overdue && state != State::Removed,
        failing,
        waiting: record
            .owed
            .iter()
            .map(|owed| {
                1 + schedule.map_or(0, |schedule| schedule.count(owed.work.tick, owed.last_tick()))
            })
            .sum(),
        nodes_disagree: carriers.windows(2).any(|pair| pair[0].schedule != pair[1].schedule),
    }
}
