//! Healthchecks-style pings: `URL/start`, then `URL` or `URL/fail`. The receiver's alarm is their
//! absence, so it also notices when no node is left to send an alert.

use crate::handler::http::{client, explain};
use crate::model::{Outcome, Secret};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use uuid::Uuid;

const TIMEOUT: Duration = Duration::from_secs(10);
const TRIES: u32 = 3;

/// Tells of an attempt's start, and of its end once that is known.
pub async fn around(job: Arc<str>, url: Secret, run: Uuid, ended: oneshot::Receiver<Outcome>) {
    let _ = ping(&url, Some("start"), run).await;
    let Ok(outcome) = ended.await else { return };
    for tries in 1..=TRIES {
        match ping(&url, (outcome != Outcome::Succeeded).then_some("fail"), run).await {
            Ok(()) => return,
            Err(error) if tries == TRIES => {
                tracing::warn!(job = &*job, %error, "its ping was not delivered")
            }
            Err(_) => tokio::time::sleep(Duration::from_secs(tries.into())).await,
        }
    }
}

async fn ping(url: &Secret, suffix: Option<&str>, run: Uuid) -> Result<(), String> {
    let mut url = url::Url::parse(url.expose()).map_err(|error| error.to_string())?;
    url.path_segments_mut().map_err(|()| "the URL has no path")?.pop_if_empty().extend(suffix);
    url.query_pairs_mut().append_pair("rid", &run.to_string());
    let response = client(None)?.get(url).timeout(TIMEOUT).send().await;
    response.and_then(reqwest::Response::error_for_status).map(drop).map_err(explain)
}
