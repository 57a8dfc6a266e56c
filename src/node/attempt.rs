//! One attempt, from its grant to its recorded outcome.

use super::{Shared, report};
use crate::handler::future::{self, Launch};
use crate::handler::{Exit, Limits, Running, Underway};
use crate::lease::{Known, Lease, PATIENCE, Sense};
use crate::model::{self, Action, Context, Grant, JobDef, Outcome, Overlap, Work};
use crate::plan::{self, Draft, Ending, Settled};
use crate::store::Lane;
use crate::time::{Moment, Time, format_duration};
use metrics::{counter, histogram};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// How often new output is stored, for those who follow it.
const OUTPUT_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_REASON: usize = 500;
const NOT_RENEWED: &str = "its lease could not be renewed in time";
/// A draining node tries this long to store an outcome, or for a lease length if it is not aborting.
const LAST_TRY: Duration = Duration::from_secs(2);

pub struct Attempt {
    pub shared: Arc<Shared>,
    pub job: Arc<JobDef>,
    pub lease: Lease,
}

pub struct Started {
    running: Underway,
    work: Work,
    at: Moment,
    store_time: Time,
}

/// Why the work was asked to stop, and when.
struct Stop {
    outcome: Outcome,
    reason: String,
    at: Moment,
}

impl Attempt {
    /// Starts the work if enough of the lease is left. A future starts when `launches` are spawned.
    pub fn start(&self, work: Work, sense: &Sense, launches: &mut Vec<Launch>) -> Option<Started> {
        let (parts, limits) = (&self.shared.parts, self.limits(None));
        if sense.moment >= limits.start_by {
            return None;
        }
        let grant = Grant {
            identity: parts.identity.clone(),
            job: self.job.clone(),
            work: work.clone(),
            token: self.lease.token,
        };
        let running = if let Action::Command(command) = &self.job.action {
            let context = Context { grant, cancellation: CancellationToken::new() };
            Underway::Command(parts.launcher.launch(command, &context, limits))
        } else {
            let (leash, launch) = future::prepare(&parts.handler_host, grant, limits);
            launches.push(launch);
            Underway::Future(leash)
        };
        Some(Started { running, work, at: sense.moment, store_time: sense.now })
    }

    /// Nothing need be done for a future for a while: it checks its own deadline.
    pub fn can_wait_until(&self, started_at: Moment) -> Moment {
        let policy = &self.job.policy;
        match self.job.action {
            Action::Command(_) => started_at,
            _ => self
                .lease
                .renew_at
                .min(started_at + (policy.lease / 10).min(policy.timeout.unwrap_or(Duration::MAX))),
        }
    }

    /// Sees the attempt through, or gives its tick back. Returns the job's record as it left it.
    /// `nudge` makes it read the record, which may ask it to cancel.
    pub async fn attend(mut self, started: Option<Started>, nudge: Arc<Notify>) -> Known {
        self.shared.busy_attempts.fetch_sub(1, Ordering::Relaxed);
        let ran = match started {
            Some(started) => self.run(started, &nudge).await,
            None => false,
        };
        if !ran {
            Box::pin(self.give_back()).await;
        }
        self.lease.records.swap_remove(0)
    }

    async fn run(&mut self, mut started: Started, nudge: &Notify) -> bool {
        let (tick, attempt, token) = (started.work.tick, started.work.attempt, self.lease.token);
        let by = started.work.requested_by.as_deref();
        let quiet = self.job.policy.quiet;
        if !quiet {
            tracing::info!(job = &*self.job.name, %tick, attempt, token, by, "started");
        }
        if attempt == 1 && by.is_none() && self.job.after().is_empty() {
            histogram!("solocron_start_lag_seconds")
                .record(started.store_time.since(tick + self.job.delay));
        }
        let ping = self.ping();
        let (exit, stop) = self.supervise(&mut started, nudge).await;
        let ended = started.running.ended_at().unwrap_or_else(|| self.shared.host().now());
        let Some(ending) = self.ending(exit, stop, &started, ended) else { return false };
        let _ = ping.map(|ping| ping.send(ending.outcome));
        let took = ended.since(started.at);
        histogram!("solocron_attempt_duration_seconds").record(took);
        report::outcome(ending.outcome, 1);
        let (job, exit_code, reason) =
            (&*self.job.name, ending.exit_code, ending.reason.as_deref());
        match ending.outcome {
            Outcome::Succeeded if quiet => {}
            Outcome::Succeeded => {
                tracing::info!(job, %tick, attempt, took = %format_duration(took), "succeeded")
            }
            outcome => {
                tracing::warn!(job, %tick, attempt, took = %format_duration(took), exit_code, reason, "{outcome}")
            }
        }
        let output = started.running.output().map(|output| output.lock().unwrap().snapshot(token));
        drop(started);
        let output = output.filter(|output| output.size() > 0).map(|output| model::encode(&output));
        super::spawns::await_company(&self.shared).await;
        self.shared.busy_attempts.fetch_add(1, Ordering::Relaxed);
        Box::pin(self.finish(ending, output)).await;
        self.shared.busy_attempts.fetch_sub(1, Ordering::Relaxed);
        true
    }

    fn limits(&self, stop: Option<&Stop>) -> Limits {
        let (policy, trusted_until) = (&self.job.policy, self.lease.trusted_until);
        let stop_at =
            self.lease.stop_at(policy.kill_after).min(stop.map_or(Moment::NEVER, |stop| stop.at));
        Limits {
            start_by: stop_at.min(trusted_until - policy.min_remaining),
            stop_at,
            kill_at: trusted_until
                .min(stop.map_or(Moment::NEVER, |stop| stop.at + policy.kill_after)),
        }
    }

    /// Renews the lease and enforces the limits until nothing of the work is left.
    async fn supervise(&mut self, started: &mut Started, nudge: &Notify) -> (Exit, Option<Stop>) {
        let (shared, job) = (self.shared.clone(), self.job.clone());
        let host = shared.host();
        let timeout_at = job.policy.timeout.map_or(Moment::NEVER, |timeout| started.at + timeout);
        let mut replace_at = self.replace_at();
        let mut output_at = if started.running.output().is_some() {
            started.at + OUTPUT_PERIOD
        } else {
            Moment::NEVER
        };
        let (mut stop, mut output_stored, mut limits) = (None::<Stop>, 0, self.limits(None));
        loop {
            let now = host.now();
            let pending = [limits.stop_at, limits.kill_at]
                .into_iter()
                .filter(|&limit| limit > now || stop.is_none());
            let causes = [timeout_at, replace_at].into_iter().filter(|_| stop.is_none());
            let is_renewing = now >= self.lease.renew_at;
            let routine =
                if is_renewing { Moment::NEVER } else { self.lease.renew_at.min(output_at) };
            let wake_at = pending.chain(causes).fold(routine, Moment::min);
            let mut lost = false;
            tokio::select! {
                biased;
                exit = std::future::poll_fn(|cx| started.running.poll_exit(cx)) => return (exit, stop),
                () = host.sleep_until(wake_at) => {}
                () = shared.aborting.cancelled(), if stop.is_none() => {}
                () = nudge.notified(), if !is_renewing => self.lease.renew_at = now,
                result = async { Box::pin(self.lease.renew()).await }, if is_renewing => lost = result.is_err(),
            }
            let now = host.now();
            if stop.is_none() {
                let record = self.lease.records[0].record().unwrap_or_default();
                replace_at = if record.paused.is_some() { Moment::NEVER } else { replace_at };
                let cause = if lost {
                    Some((Outcome::Interrupted, "its lease was lost".into()))
                } else if now >= self.lease.stop_at(job.policy.kill_after) {
                    Some((Outcome::Interrupted, NOT_RENEWED.into()))
                } else if let Some(by) = record.lease.and_then(|held| held.cancelled_by) {
                    Some((Outcome::Cancelled, format!("cancelled by {by}")))
                } else if now >= timeout_at {
                    Some((
                        Outcome::TimedOut,
                        format!(
                            "it ran for more than {}",
                            format_duration(timeout_at.since(started.at))
                        ),
                    ))
                } else if now >= replace_at {
                    Some((Outcome::Cancelled, "replaced by the next tick".into()))
                } else {
                    shared
                        .aborting
                        .is_cancelled()
                        .then(|| (Outcome::Interrupted, "the node stopped".into()))
                };
                stop = cause.map(|(outcome, reason)| Stop { outcome, reason, at: now });
            }
            let before = std::mem::replace(&mut limits, self.limits(stop.as_ref()));
            if limits != before || now >= limits.stop_at {
                started.running.limit(limits);
            }
            if now >= output_at {
                output_at = now + OUTPUT_PERIOD;
                output_stored = self.store_output(&*started.running, output_stored);
            }
        }
    }

    fn replace_at(&self) -> Moment {
        let next_tick =
            || self.job.schedule.next_after(self.lease.records[0].record().ok()?.cursor);
        let replacing = (self.job.policy.overlap == Overlap::Replace).then(next_tick).flatten();
        replacing
            .map_or(Moment::NEVER, |tick| self.shared.parts.session.when(tick + self.job.delay))
    }

    /// Stores the output if it has grown past `stored`, without waiting. Returns its size.
    fn store_output(&self, running: &dyn Running, stored: u64) -> u64 {
        let Some(mut output) = running.output().map(|output| output.lock().unwrap()) else {
            return stored;
        };
        if output.size() > stored {
            let (session, owner) = (self.shared.parts.session.clone(), self.lease.owner);
            let (known, output) =
                (self.lease.records[0].clone(), model::encode(&output.snapshot(self.lease.token)));
            self.shared.host().spawn(Box::pin(async move {
                let deadline = session.host.now() + PATIENCE;
                let keep =
                    |drafts: &mut [Draft], _: &_| keep_output(&mut drafts[0], owner, &output);
                let _ = session.update(Lane::Other, &mut [known], deadline, keep).await;
            }));
        }
        output.size()
    }

    #[cfg(feature = "http")]
    fn ping(&self) -> Option<tokio::sync::oneshot::Sender<Outcome>> {
        let url = self.job.policy.ping.clone()?;
        let (outcome, ended) = tokio::sync::oneshot::channel();
        let pings = crate::alert::ping::around(self.job.name.clone(), url, self.lease.owner, ended);
        self.shared.parts.handler_host.spawn(Box::pin(self.shared.errands.track_future(pings)));
        Some(outcome)
    }

    #[cfg(not(feature = "http"))]
    fn ping(&self) -> Option<tokio::sync::oneshot::Sender<Outcome>> {
        None
    }

    /// `None` if the work never began.
    fn ending(
        &self,
        exit: Exit,
        stop: Option<Stop>,
        started: &Started,
        ended: Moment,
    ) -> Option<Ending> {
        let mut retry_after = Some(Duration::ZERO);
        let (outcome, exit_code, mut reason) = match (exit, stop) {
            (Exit::NotStarted, Some(stop)) if stop.outcome != Outcome::Interrupted => {
                (stop.outcome, None, Some(stop.reason))
            }
            (Exit::NotStarted, _) => return None,
            (Exit::Succeeded { exit_code }, _) => (Outcome::Succeeded, exit_code, None),
            (Exit::Failed { exit_code, reason, retry_after: wait }, _) => {
                retry_after = Some(wait);
                (Outcome::Failed, exit_code, reason)
            }
            (Exit::Fenced, _) => {
                counter!("solocron_fenced_total").increment(1);
                retry_after = None;
                (Outcome::Failed, None, Some(model::Fenced.to_string()))
            }
            (Exit::Unanswered { reason }, _) => (Outcome::Interrupted, None, Some(reason)),
            (Exit::Stopped { exit_code }, Some(stop)) => {
                (stop.outcome, exit_code, Some(stop.reason))
            }
            // The limit passed while this process was frozen.
            (Exit::Stopped { exit_code }, None) => {
                (Outcome::Interrupted, exit_code, Some(NOT_RENEWED.into()))
            }
        };
        if outcome == Outcome::Interrupted
            && ended >= self.lease.stop_at(self.job.policy.kill_after)
        {
            counter!("solocron_leases_lost_total").increment(1);
        }
        reason
            .iter_mut()
            .for_each(|reason| reason.truncate(reason.floor_char_boundary(LONGEST_REASON)));
        let mailed = started.running.output().filter(|_| self.job.policy.mail_output.is_some());
        let printed = mailed.map(|output| output.lock().unwrap().snapshot(0).text_from(0));
        let sense = self.shared.parts.session.sense();
        Some(Ending {
            outcome,
            started_at: started.store_time,
            finished_at: sense.now - sense.moment.since(ended),
            exit_code,
            reason,
            retry_after,
            printed: printed.filter(|text| !text.is_empty()),
        })
    }

    async fn finish(&mut self, ending: Ending, output: Option<Vec<u8>>) {
        let (job, owner, mut news) = (self.job.clone(), self.lease.owner, Vec::new());
        let settled = self.release(|draft| {
            output.iter().for_each(|output| keep_output(draft, owner, output));
            let settled = plan::finish(draft, &job, owner, &ending);
            news = std::mem::take(&mut draft.news);
            settled
        });
        match settled.await {
            Some(Settled::Released) => report::news(&job, &news),
            Some(Settled::Corrected) => tracing::info!(
                job = &*job.name,
                "the lease had expired; its entry in the history is now corrected"
            ),
            Some(Settled::NotOwner) => {
                tracing::debug!(job = &*job.name, "the lease was no longer this attempt's")
            }
            None => tracing::warn!(
                job = &*job.name,
                "the outcome could not be stored; it will be recorded as interrupted"
            ),
        }
    }

    async fn give_back(&mut self) {
        let (job, owner) = (self.job.clone(), self.lease.owner);
        if self.lease.token != 0 && !self.shared.draining.is_cancelled() {
            counter!("solocron_grants_too_late_total").increment(1);
            tracing::warn!(
                job = &*job.name,
                "too little of the lease was left to start; giving the tick back"
            );
        }
        let settled = self.release(|draft| plan::give_back(draft, owner)).await;
        let result = if settled.is_some() { "confirmed" } else { "unconfirmed" };
        counter!("solocron_give_backs_total", "result" => result).increment(1);
        // Whatever spoilt this claim may spoil the next, so other nodes get the first try.
        let host = self.shared.host();
        host.sleep_until(host.now() + super::claim::FAILURE_PAUSE).await;
    }

    async fn release(
        &mut self,
        mut free_job: impl FnMut(&mut Draft) -> Settled,
    ) -> Option<Settled> {
        let (shared, owner, length) =
            (self.shared.clone(), self.lease.owner, self.job.policy.lease);
        let give_up = async {
            // Almost every release is done long before this looks at the tokens.
            let host = shared.host();
            host.sleep_until(host.now() + LAST_TRY).await;
            shared.draining.cancelled().await;
            shared.aborting.run_until_cancelled(host.sleep_until(host.now() + length)).await;
        };
        let free = |drafts: &mut [Draft], _: &_| {
            plan::lock::release(&mut drafts[1..], owner);
            free_job(&mut drafts[0])
        };
        self.lease.release(free, give_up).await
    }
}

/// The slot is that of the newest attempt, so it is this one's only until another is granted.
fn keep_output(draft: &mut Draft, owner: uuid::Uuid, output: &[u8]) {
    let record = &draft.record;
    let lapsed = record
        .lapsed
        .as_ref()
        .filter(|lapsed| lapsed.token == record.token)
        .map(|lapsed| &lapsed.lease);
    if record.lease.as_ref().or(lapsed).is_some_and(|held| held.owner == owner) {
        draft.outputs.push((record.attempts, output.to_vec()));
    }
}
