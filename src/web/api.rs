//! The JSON API under `/api`.

use super::{Role, Site};
use crate::ops::{self, HistoryRow, JobStatus, OpsError, Status};
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const LARGEST_PAGE: usize = 1_000;
/// Viewers share one reading of all jobs for this long, or for ten times what it took.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(1);
const TIMELINE_JOBS: usize = 100;
const TIMELINE_ENTRIES: u64 = 30;

type Answer = Result<Json<Value>, OpsError>;

pub fn routes(site: Arc<Site>) -> Router<Arc<Site>> {
    Router::new()
        .route("/jobs", get(jobs))
        .route("/job", get(job))
        .route("/output", get(output))
        .route("/timeline", get(timeline))
        .route("/actions", post(act))
        .layer(from_fn_with_state(site, authorize))
}

fn refuse(status: StatusCode, message: impl ToString) -> Response {
    (status, Json(json!({ "error": message.to_string() }))).into_response()
}

impl IntoResponse for OpsError {
    fn into_response(self) -> Response {
        let status = match self {
            OpsError::Store(_) => StatusCode::BAD_GATEWAY,
            OpsError::NoSuchJob(_) => StatusCode::NOT_FOUND,
            OpsError::Invalid(_) => StatusCode::BAD_REQUEST,
            OpsError::Refused(_) => StatusCode::CONFLICT,
        };
        refuse(status, self)
    }
}

async fn authorize(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    match site.role(request.headers()) {
        None if site.access.token.is_none() && site.access.read_token.is_none() => refuse(
            StatusCode::UNAUTHORIZED,
            "this node has no token: set `token` in the job list, or run `solocron ui`",
        ),
        None => refuse(StatusCode::UNAUTHORIZED, "the token is missing or wrong"),
        Some(Role::Reader) if request.method() != Method::GET => {
            refuse(StatusCode::FORBIDDEN, "this token may only read")
        }
        Some(_) => next.run(request).await,
    }
}

async fn snapshot(site: &Site) -> ops::Result<Arc<Status>> {
    let mut snapshot = site.snapshot.lock().await;
    if let Some((_, status)) =
        snapshot.as_ref().filter(|(fresh_until, _)| Instant::now() < *fresh_until)
    {
        return Ok(status.clone());
    }
    let began = Instant::now();
    let status = Arc::new(site.operator.status(&site.operator.all().await?).await?);
    *snapshot = Some((Instant::now() + SNAPSHOT_LIFE.max(began.elapsed() * 10), status.clone()));
    Ok(status)
}

#[derive(Deserialize)]
struct Filter {
    state: Option<ops::State>,
    #[serde(default)]
    search: String,
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
}

async fn jobs(
    State(site): State<Arc<Site>>,
    Query(filter): Query<Filter>,
    headers: HeaderMap,
) -> Answer {
    let (status, search) = (snapshot(&site).await?, filter.search.to_lowercase());
    let mut found: Vec<&JobStatus> = status
        .jobs
        .iter()
        .filter(|job| search.is_empty() || job.name.to_lowercase().contains(&search))
        .collect();
    let mut counts = BTreeMap::new();
    found.iter().for_each(|job| *counts.entry(job.state).or_insert(0) += 1);
    found.retain(|job| filter.state.is_none_or(|state| job.state == state));
    let page: Vec<_> = found
        .iter()
        .skip(filter.offset)
        .take(filter.limit.unwrap_or(100).min(LARGEST_PAGE))
        .collect();
    Ok(Json(json!({
        "namespace": site.operator.target.namespace,
        "now": status.now.timestamp(),
        "can_act": site.role(&headers) == Some(Role::Operator),
        "counts": counts,
        "total": found.len(),
        "jobs": page,
        "nodes": status.nodes,
    })))
}

#[derive(Deserialize)]
struct Named {
    name: String,
    token: Option<i64>,
}

async fn job(State(site): State<Arc<Site>>, Query(query): Query<Named>) -> Answer {
    Ok(Json(json!(site.operator.detail(&site.operator.find(&query.name).await?, 100).await?)))
}

async fn output(State(site): State<Arc<Site>>, Query(query): Query<Named>) -> Answer {
    for job in site.operator.find(&query.name).await? {
        if let Some(output) =
            site.operator.output(&job, query.token.unwrap_or(job.record.token)).await?
        {
            return Ok(Json(json!({ "text": output.text_from(0) })));
        }
    }
    Ok(Json(json!({ "text": null })))
}

/// The last attempts of the jobs that were active most recently.
async fn timeline(State(site): State<Arc<Site>>) -> Answer {
    let status = snapshot(&site).await?;
    let mut active: Vec<&JobStatus> = status
        .jobs
        .iter()
        .filter(|job| job.running.is_some() || job.last_finished_at.is_some())
        .collect();
    active.sort_by_key(|job| std::cmp::Reverse((job.running.is_some(), job.last_finished_at)));
    let complete = active.len() <= TIMELINE_JOBS;
    active.truncate(TIMELINE_JOBS);
    let keys =
        active.iter().map(|job| crate::model::key::job(&job.name, job.host.as_deref())).collect();
    let jobs = site.operator.stored(keys).await?;
    let mut attempts: Vec<HistoryRow> = site.operator.history(&jobs, TIMELINE_ENTRIES).await?;
    attempts.retain(|row| row.node.is_some());
    let current = site.operator.status(&jobs).await?;
    let running: Vec<_> = current.jobs.iter().filter(|job| job.running.is_some()).collect();
    Ok(Json(
        json!({ "now": current.now.timestamp(), "nodes": current.nodes, "attempts": attempts, "running": running, "complete": complete }),
    ))
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum Action {
    Trigger,
    Rerun { tick: String },
    Pause { reason: Option<String> },
    Resume,
    Cancel,
}

#[derive(Deserialize)]
struct Order {
    job: String,
    /// A token is shared, so this is the caller's own word.
    by: Option<String>,
    #[serde(flatten)]
    action: Action,
}

async fn act(State(site): State<Arc<Site>>, Json(order): Json<Order>) -> Answer {
    let by = match order.by.filter(|by| !by.trim().is_empty()) {
        Some(by) => crate::model::key::check_name(&by)
            .map(|()| format!("{by} (web)"))
            .map_err(OpsError::Invalid)?,
        None => "web".into(),
    };
    let (operator, mut tick) = (&site.operator, None);
    let jobs = operator.find(&order.job).await?;
    match order.action {
        Action::Trigger => {
            for job in operator.carried(jobs).await? {
                tick = Some(operator.trigger(&job, &by).await?);
            }
        }
        Action::Rerun { tick: text } => {
            let job = ops::only(&jobs)?;
            operator
                .rerun(job, *tick.insert(operator.resolve_tick(job, &text).await?.tick), &by)
                .await?;
        }
        Action::Pause { reason } => {
            operator
                .pause(&jobs, reason.as_deref().filter(|reason| !reason.is_empty()), false, &by)
                .await?
        }
        Action::Resume => operator.resume(&jobs, &by).await?,
        Action::Cancel => operator.cancel(&jobs, false, &by).await?,
    }
    *site.snapshot.lock().await = None;
    Ok(Json(
        json!({ "tick": tick.map(|tick| tick.timestamp()), "warning": operator.obstacle(&order.job).await? }),
    ))
}
