//! Which outcomes raise an alert. The alert is stored in the same write as the outcome, so there is
//! one for the cluster, and a crash loses none.

use super::{Draft, Ending};
use crate::model::{Alarm, Entry, JobDef, Outcome, Record, Signal};
use crate::time::Time;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// This many skipped ticks, in one run or in runs close together, are trouble.
const SKIPS_TO_ALERT: u64 = 3;
/// A job may send `BURST` alerts at once, and then one for each `STEP`.
const BURST: u32 = 4;
const STEP: Duration = Duration::from_secs(15 * 60);

/// An alert, as it waits in the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    /// An outcome's name, `recovered`, or `output`.
    pub event: String,
    pub job: String,
    pub tick: Option<String>,
    pub count: u64,
    pub attempt: Option<u32>,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    /// Alerts of this job that the rate limit held back since the last one.
    pub withheld: u64,
    /// For `output`: the recipients, and what the job printed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail: Option<(String, String)>,
}

pub(super) fn observe(draft: &mut Draft, job: &JobDef, entry: &Entry) {
    if job.policy.alert_channels.is_empty() {
        return;
    }
    let paused = draft.record.paused.is_some();
    let mut alarm = draft.record.alarm.take().unwrap_or_default();
    let event = match entry.outcome {
        // A backfill does not mend last night's failure.
        Outcome::Succeeded if draft.record.summary.failed_tick > Some(entry.tick) => None,
        Outcome::Succeeded => {
            // A job that always overruns succeeds between its skips, so one success clears little.
            alarm.skip_pressure = alarm.skip_pressure.saturating_sub(1);
            (alarm.raised && alarm.skip_pressure == 0).then_some("recovered")
        }
        Outcome::Cancelled => None,
        Outcome::Skipped if paused => None,
        Outcome::Skipped => {
            let before = alarm.skip_pressure;
            alarm.skip_pressure = (before + entry.count() + 1).min(SKIPS_TO_ALERT + 1);
            (!alarm.raised && alarm.skip_pressure > SKIPS_TO_ALERT).then_some("skipped")
        }
        trouble => Some(trouble.as_str()),
    };
    if let Some(event) = event {
        let attempt = entry.attempt.as_ref();
        let alert = Alert {
            event: event.into(),
            tick: Some(entry.tick.to_string()),
            count: entry.count(),
            attempt: attempt.map(|attempt| attempt.attempt),
            node: attempt.map(|attempt| attempt.node.clone()),
            exit_code: attempt.and_then(|attempt| attempt.exit_code),
            reason: entry.reason.clone(),
            ..Alert::default()
        };
        raise(draft, job, &mut alarm, alert, entry.finished_at);
    }
    draft.record.alarm = (*alarm != Alarm::default()).then_some(alarm);
}

fn raise(draft: &mut Draft, job: &JobDef, alarm: &mut Alarm, mut alert: Alert, now: Time) {
    alarm.raised = alert.event != "recovered";
    if now < allowed_at(alarm) {
        alarm.withheld += 1;
        return;
    }
    alarm.budget_at = alarm.budget_at.max(now) + STEP;
    alert.job = job.name.to_string();
    alert.withheld = std::mem::take(&mut alarm.withheld);
    for channel in &job.policy.alert_channels {
        send(draft, channel, &alert, now);
    }
}

fn allowed_at(alarm: &Alarm) -> Time {
    alarm.budget_at - STEP * (BURST - 1)
}

/// When the rate limit lets the state that it held back be told.
pub(super) fn next_wake(record: &Record) -> Time {
    record.alarm.as_deref().filter(|alarm| alarm.withheld > 0).map_or(Time::NEVER, allowed_at)
}

/// Tells how a job stands after alerts were held back, so that the last word is always true.
pub(super) fn catch_up(draft: &mut Draft, job: &JobDef, now: Time) {
    if now < next_wake(&draft.record) {
        return;
    }
    let Some(mut alarm) = draft.record.alarm.take() else { return };
    let trouble = draft.record.summary.recent().find(|&outcome| outcome != Outcome::Succeeded);
    let event = trouble.filter(|_| alarm.raised).map_or("recovered", Outcome::as_str);
    let alert = Alert { event: event.into(), count: 1, ..Alert::default() };
    raise(draft, job, &mut alarm, alert, now);
    draft.record.alarm = Some(alarm);
}

/// cron's `MAILTO`.
pub(super) fn mail_output(draft: &mut Draft, job: &JobDef, ending: &Ending) {
    if let (Some((channel, to, failures_only)), Some(printed)) =
        (&job.policy.mail_output, &ending.printed)
        && !(*failures_only && ending.outcome == Outcome::Succeeded)
    {
        let alert = Alert {
            event: "output".into(),
            job: job.name.to_string(),
            count: 1,
            exit_code: ending.exit_code,
            mail: Some((to.clone(), printed.clone())),
            ..Alert::default()
        };
        send(draft, channel, &alert, ending.finished_at);
    }
}

fn send(draft: &mut Draft, channel: &str, alert: &Alert, at: Time) {
    let message = serde_json::to_string(alert).expect("an alert is plain data");
    draft.signal(channel, Signal::Alert { message, at });
}
