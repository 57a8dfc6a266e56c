//! Telling people. Each channel is a job of its own, whose ticks are the alerts: so an alert is
//! sent by one node, is retried, survives that node's crash, and holds up no other job.

#[cfg(feature = "mail")]
pub mod mail;
#[cfg(feature = "http")]
pub mod ping;
#[cfg(feature = "http")]
pub mod webhook;

use crate::model::{Context, Function};
use crate::plan::alarm::Alert;
use std::sync::Arc;

/// An alert, with what the channel's node knows about it.
#[derive(Debug, serde::Serialize)]
pub struct Notice {
    /// The same if the alert has to be sent again.
    pub id: String,
    pub namespace: String,
    pub at: String,
    pub text: String,
    #[serde(flatten)]
    pub alert: Alert,
}

/// Makes the handler of a channel's job.
pub fn channel<F>(deliver: impl Fn(Notice) -> F + Send + Sync + 'static) -> Function
where
    F: Future<Output = Result<(), String>> + Send + 'static,
{
    Arc::new(move |context: Context| {
        let namespace = context.grant.identity.namespace.clone();
        // A tick that an operator triggers has no message, and serves as a test.
        let test =
            Alert { event: "test".into(), job: context.job().into(), count: 1, ..Alert::default() };
        let alert = context.grant.work.message.as_deref().map_or(Ok(test), serde_json::from_str);
        let delivery = alert.map(|alert| {
            let (id, at, text) = (
                context.idempotency_key(),
                context.tick().to_string(),
                describe(&namespace, &alert),
            );
            deliver(Notice { id, namespace, at, text, alert })
        });
        Box::pin(async move { Ok(delivery?.await?) })
    })
}

fn describe(namespace: &str, alert: &Alert) -> String {
    let happened = match (alert.event.as_str(), alert.count) {
        ("timed_out", _) => "timed out".into(),
        ("interrupted", _) => "was interrupted".into(),
        ("missed", 1) => "missed a tick".into(),
        ("missed", count) => format!("missed {count} ticks"),
        ("skipped", _) => "keeps being skipped".into(),
        ("output", _) => "printed this".into(),
        ("test", _) => "delivers alerts; this is a test".into(),
        (event, _) => event.to_owned(),
    };
    let details = [
        alert.reason.clone(),
        alert.exit_code.filter(|&code| code != 0).map(|code| format!("exit code {code}")),
        alert.tick.as_ref().map(|tick| format!("tick {tick}")),
        alert.attempt.filter(|&attempt| attempt > 1).map(|attempt| format!("attempt {attempt}")),
        alert.node.as_ref().map(|node| format!("on {node}")),
        (alert.withheld > 0).then(|| format!("{} earlier alerts were held back", alert.withheld)),
    ];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let text = format!("[{namespace}] {} {happened}", alert.job);
    if details.is_empty() { text } else { format!("{text}: {details}") }
}
