//! Log lines and metrics for outcomes, whoever records them.

use crate::model::{Entry, JobDef, Outcome};
use metrics::counter;

pub fn claims(result: &'static str, count: u64) {
    if count > 0 {
        counter!("solocron_claims_total", "result" => result).increment(count);
    }
}

pub fn refusal(reason: &'static str) {
    claims("refused", 1);
    counter!("solocron_claims_refused_total", "reason" => reason).increment(1);
}

pub fn outcome(outcome: Outcome, count: u64) {
    counter!("solocron_outcomes_total", "outcome" => outcome.as_str()).increment(count);
}

/// For ticks that never started, and attempts whose holder could not speak for them.
pub fn news(job: &JobDef, entries: &[Entry]) {
    for entry in entries {
        outcome(entry.outcome, entry.count());
        let (job, tick, count) = (&*job.name, entry.tick, entry.run_of.map(|(count, _)| count));
        let last_tick = count.map(|_| tracing::field::display(entry.last_tick()));
        let reason = entry.reason.as_deref().unwrap_or_default();
        match entry.outcome {
            Outcome::Skipped => tracing::info!(job, %tick, count, last_tick, "skipped: {reason}"),
            outcome => tracing::warn!(job, %tick, count, last_tick, "{outcome}: {reason}"),
        }
    }
}
