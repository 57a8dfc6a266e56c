//! `/metrics`: this process's counters, and a few series for each job, read from the store.

use super::Site;
use crate::model::Outcome;
use crate::ops::{JobStatus, State as JobState};
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::formatting::sanitize_label_value;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use std::fmt::Write;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// Only the first jobs of a list get series of their own.
pub const MOST_JOBS: usize = 1_000;
pub const UPKEEP_PERIOD: Duration = Duration::from_secs(5);
/// A scrape does not hang with the store.
const STORE_PATIENCE: Duration = Duration::from_secs(2);
const BUCKETS: &[f64] =
    &[0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0, 3_600.0, 21_600.0];

/// Name, help, and the label with its values. They start at zero, so that `increase` sees the first event.
const COUNTERS: &[(&str, &str, &str, &[&str])] = &[
    ("solocron_claims_total", "Claims, by result.", "result", &["granted", "refused", "unknown"]),
    (
        "solocron_claims_refused_total",
        "Refused claims, by reason.",
        "reason",
        &["already_claimed", "held"],
    ),
    (
        "solocron_grants_too_late_total",
        "Grants with too little of the lease left to start.",
        "",
        &[],
    ),
    (
        "solocron_give_backs_total",
        "Ticks given back without starting.",
        "result",
        &["confirmed", "unconfirmed"],
    ),
    (
        "solocron_renewals_total",
        "Renewals, by result.",
        "result",
        &["renewed", "unknown", "not_owner"],
    ),
    ("solocron_leases_lost_total", "Attempts interrupted because their lease was lost.", "", &[]),
    (
        "solocron_releases_unconfirmed_total",
        "Releases not confirmed before the lease expired.",
        "",
        &[],
    ),
    ("solocron_fenced_total", "Attempts that their resource refused for a stale token.", "", &[]),
];

static RECORDER: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    let recorder =
        PrometheusBuilder::new().set_buckets(BUCKETS).expect("there are buckets").build_recorder();
    let handle = recorder.handle();
    // A program that has a recorder of its own keeps it, and gets solocron's metrics there.
    let _ = metrics::set_global_recorder(recorder);
    for &(name, help, label, values) in COUNTERS {
        describe_counter!(name, help);
        values.iter().for_each(|&value| counter!(name, label => value).increment(0));
        values.is_empty().then(|| counter!(name).increment(0));
    }
    describe_counter!("solocron_outcomes_total", "Outcomes of ticks and attempts.");
    Outcome::ALL.iter().for_each(|outcome| {
        counter!("solocron_outcomes_total", "outcome" => outcome.as_str()).increment(0)
    });
    describe_histogram!(
        "solocron_start_lag_seconds",
        "From a tick's due time to the start of its first attempt."
    );
    describe_histogram!("solocron_attempt_duration_seconds", "How long attempts held their lease.");
    describe_gauge!("solocron_attempts_running", "Attempts on this node.");
    describe_gauge!("solocron_store_up", "Whether the store answered the last pulse.");
    describe_gauge!("solocron_config_ok", "Whether the last job list read was valid.");
    handle
});

type JobSeries = (&'static str, &'static str, fn(&JobStatus) -> Option<i64>);

const JOB_SERIES: [JobSeries; 5] = [
    ("last_success_timestamp_seconds", "When the job last succeeded.", |job| {
        Some(job.last_success_at?.as_second())
    }),
    ("next_due_timestamp_seconds", "When the job is next due.", |job| Some(job.next?.as_second())),
    ("overdue", "Whether work has been due for over a minute.", |job| {
        Some((job.overdue || job.state == JobState::NoNode).into())
    }),
    ("paused", "Whether the job is paused.", |job| Some(job.paused.is_some().into())),
    ("failing", "Whether the job's last run ended badly.", |job| Some(job.failing.into())),
];

pub fn install() {
    LazyLock::force(&RECORDER);
}

pub fn upkeep() {
    RECORDER.run_upkeep();
}

pub async fn render(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let keys = site.watched.lock().unwrap().clone();
    let status = tokio::time::timeout(STORE_PATIENCE, site.operator.status_of(keys))
        .await
        .ok()
        .and_then(Result::ok);
    let mut text = RECORDER.render();
    for (name, help, value) in JOB_SERIES {
        let _ =
            writeln!(text, "# HELP solocron_job_{name} {help}\n# TYPE solocron_job_{name} gauge");
        for (job, value) in
            status.iter().flat_map(|status| &status.jobs).filter_map(|job| Some((job, value(job)?)))
        {
            // `job` is Prometheus's own label for the scrape target.
            let _ = writeln!(
                text,
                "solocron_job_{name}{{name=\"{}\"}} {value}",
                sanitize_label_value(&job.name)
            );
        }
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}
