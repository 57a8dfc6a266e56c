//! Operators' actions. Each is one conditional write, signed with who asked.

use super::HistoryRow;
use super::{Found, Operator, OpsError, PATIENCE, Result};
use crate::model::ALERT_CHANNEL;
use crate::model::Outcome;
use crate::plan::{Draft, operate};
use crate::schedule::Schedule;
use crate::store::{BATCH, Lane, StoreError};
use crate::time::{Time, parse_time};
use futures_util::{StreamExt, TryStreamExt};

const LONGEST_REASON: usize = 500;
const LARGEST_BACKFILL: u64 = 1_000_000;

/// What a backfill would run.
pub struct Backfill {
    /// Runs of consecutive ticks, both ends included.
    pub runs: Vec<(Time, Time)>,
    pub count: u64,
    /// Ticks in the range that the history shows as succeeded.
    pub succeeded: u64,
    /// Part of the range is older than the history that is kept.
    pub outlasts_history: bool,
}

pub struct PastTick {
    pub tick: Time,
    /// Its last entry, if that is still kept, is a success.
    pub has_succeeded: bool,
}

impl Operator {
    /// `edit` returns its value and the words for the record of actions.
    async fn act<T>(
        &self,
        job: &Found,
        by: &str,
        edit: impl Fn(&mut Draft, Time) -> std::result::Result<(T, String), String>,
    ) -> Result<T> {
        let (mut records, deadline) = ([job.known.clone()], self.session.host.now() + PATIENCE);
        let acted = self.session.update(Lane::Other, &mut records, deadline, |drafts, sense| {
            let mut edited = drafts[0].clone();
            let (value, what) = edit(&mut edited, sense.now)?;
            let sets_pause = edited.record.paused != drafts[0].record.paused;
            operate::sign(&mut edited, by, what, sets_pause, sense.now);
            drafts[0] = edited;
            Ok(value)
        });
        match acted.await {
            Ok((result, _)) => result
                .map_err(|cause: String| OpsError::Refused(format!("`{}`: {cause}", job.name()))),
            Err(StoreError::Unknown(cause)) => Err(StoreError::Unknown(format!(
                "{cause}; it may have been done all the same, so see `status` before you repeat it"
            ))
            .into()),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn trigger(&self, job: &Found, by: &str) -> Result<Time> {
        self.act(job, by, |draft, now| {
            operate::trigger(draft, by, now).map(|tick| (tick, format!("trigger {tick}")))
        })
        .await
    }

    /// Reads `last`, a time, or a date on which the job has one tick.
    pub async fn resolve_tick(&self, job: &Found, text: &str) -> Result<PastTick> {
        let history = self.history_from(job, 0).await?;
        let tick = find_tick(job, &history, text)?;
        let last = history.iter().find(|row| Time::from(row.tick) == tick);
        Ok(PastTick {
            tick,
            has_succeeded: last.is_some_and(|row| row.outcome == Outcome::Succeeded),
        })
    }

    /// Returns the number of the attempt that is now owed.
    pub async fn rerun(&self, job: &Found, tick: Time, by: &str) -> Result<u32> {
        if job.name().starts_with(ALERT_CHANNEL) {
            return Err(OpsError::Invalid(
                "an alert's text is not kept, so it cannot be sent again".into(),
            ));
        }
        check_past(job, &job.schedule()?, tick)?;
        let history = self.history_from(job, 0).await?;
        let attempt = 1 + history
            .iter()
            .filter(|row| Time::from(row.tick) == tick)
            .filter_map(|row| row.attempt)
            .max()
            .unwrap_or(0);
        self.act(job, by, |draft, now| {
            operate::rerun(draft, tick, attempt, by, now)
                .map(|()| (attempt, format!("rerun {tick}")))
        })
        .await
    }

    pub async fn plan_backfill(
        &self,
        job: &Found,
        from: &str,
        to: &str,
        repeat_succeeded: bool,
    ) -> Result<Backfill> {
        let schedule = job.schedule()?;
        let read = |text| parse_time(text, schedule.zone()).map_err(OpsError::Invalid);
        let (after, to) = (read(from)?.0.just_before(), read(to)?.1);
        let no_tick = || {
            OpsError::Invalid(format!(
                "`{}` ({}) has no tick in that range",
                job.name(),
                schedule.expression()
            ))
        };
        let last = schedule.last_between(after, to).ok_or_else(no_tick)?;
        check_past(job, &schedule, last)?;
        let total = schedule.count(after, last);
        if total > LARGEST_BACKFILL {
            return Err(OpsError::Invalid(format!(
                "that is {total} ticks, and a backfill takes at most {LARGEST_BACKFILL}"
            )));
        }
        let history = self.history_from(job, 0).await?;
        let succeeded = history
            .iter()
            .filter(|row| row.outcome == Outcome::Succeeded)
            .map(|row| Time::from(row.tick));
        let mut succeeded: Vec<Time> = succeeded
            .filter(|&tick| after < tick && tick <= last && schedule.has_tick(tick))
            .collect();
        succeeded.sort();
        succeeded.dedup();
        let left_out = if repeat_succeeded { &[][..] } else { &succeeded };
        let starts = [after].into_iter().chain(left_out.iter().copied());
        let ends = left_out.iter().map(|tick| tick.just_before()).chain([last]);
        let runs = starts.zip(ends).filter_map(|(after, through)| {
            schedule.next_after(after).zip(schedule.last_between(after, through))
        });
        Ok(Backfill {
            runs: runs.collect(),
            count: total - left_out.len() as u64,
            succeeded: succeeded.len() as u64,
            outlasts_history: job.record.history.start > 0
                && history
                    .iter()
                    .all(|row| Some(Time::from(row.tick)) > schedule.next_after(after)),
        })
    }

    pub async fn backfill(&self, job: &Found, backfill: &Backfill, by: &str) -> Result<()> {
        let what = format!(
            "backfill {} ticks from {}",
            backfill.count,
            backfill.runs.first().map_or(Time::default(), |run| run.0)
        );
        self.act(job, by, |draft, now| match draft.record.schedule == job.record.schedule {
            true => operate::backfill(draft, &backfill.runs, by, now).map(|()| ((), what.clone())),
            false => Err("its schedule has just changed".into()),
        })
        .await
    }

    pub async fn pause(
        &self,
        jobs: &[Found],
        reason: Option<&str>,
        with_all: bool,
        by: &str,
    ) -> Result<()> {
        if reason.is_some_and(|reason| reason.len() > LONGEST_REASON) {
            return Err(OpsError::Invalid(format!(
                "a reason may have at most {LONGEST_REASON} bytes"
            )));
        }
        let what = reason.map_or("pause".into(), |reason| format!("pause: {reason}"));
        self.act_on_each(jobs, by, &what, |draft, now| {
            operate::pause(draft, by, reason, with_all, now)
        })
        .await
    }

    pub async fn resume(&self, jobs: &[Found], by: &str) -> Result<()> {
        self.act_on_each(jobs, by, "resume", |draft, _| draft.record.paused = None).await
    }

    async fn act_on_each(
        &self,
        jobs: &[Found],
        by: &str,
        what: &str,
        edit: impl Fn(&mut Draft, Time) + Sync,
    ) -> Result<()> {
        let edit = |draft: &mut Draft, now| {
            edit(draft, now);
            Ok(((), what.to_owned()))
        };
        futures_util::stream::iter(0..jobs.len())
            .map(Ok)
            .try_for_each_concurrent(BATCH * 3, |index| self.act(&jobs[index], by, edit))
            .await
    }

    /// Succeeds if any of the records had something to cancel.
    pub async fn cancel(&self, jobs: &[Found], waiting: bool, by: &str) -> Result<()> {
        let mut results = Vec::new();
        for job in jobs {
            results.push(
                self.act(job, by, |draft, _| {
                    operate::cancel(draft, waiting, by).map(|()| ((), "cancel".into()))
                })
                .await,
            );
        }
        results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
    }
}

/// A tick that is still open would run twice: once now, and once in its own turn.
fn check_past(job: &Found, schedule: &Schedule, tick: Time) -> Result<()> {
    match tick > job.record.cursor && schedule.has_tick(tick) {
        true => Err(OpsError::Refused(format!(
            "`{}`: the tick at {tick} has not had its own turn yet",
            job.name()
        ))),
        false => Ok(()),
    }
}

fn find_tick(job: &Found, history: &[HistoryRow], text: &str) -> Result<Time> {
    let schedule = job.schedule()?;
    if text.eq_ignore_ascii_case("last") {
        // Not the last entry, which may be a backfill's or a skipped tick's.
        let tick_of = |row: &HistoryRow| row.last_tick.unwrap_or(row.tick);
        let last = history.iter().max_by_key(|row| (row.outcome != Outcome::Skipped, tick_of(row)));
        return last
            .map(|row| tick_of(row).into())
            .ok_or_else(|| OpsError::Refused(format!("`{}` has no history yet", job.name())));
    }
    let (from, to) = parse_time(text, schedule.zone()).map_err(OpsError::Invalid)?;
    let in_range = |tick: &Time| (from..=to).contains(tick);
    let mut ticks: Vec<Time> =
        schedule.ticks_after(from.just_before()).take_while(in_range).take(2).collect();
    if ticks.is_empty() {
        // Triggers, ticks of an earlier schedule and those of a job with `after`.
        ticks = history
            .iter()
            .flat_map(|row| [Some(row.tick), row.last_tick])
            .flatten()
            .map(Time::from)
            .filter(in_range)
            .collect();
        ticks.sort();
        ticks.dedup();
    }
    match ticks[..] {
        [tick] => Ok(tick),
        [] => {
            let nearest =
                schedule.next_after(to).map(|next| format!("; the next after it is {next}"));
            Err(OpsError::Invalid(format!(
                "`{}` has no tick at {text}{}",
                job.name(),
                nearest.unwrap_or_default()
            )))
        }
        [first, ..] => Err(OpsError::Invalid(format!(
            "`{}` has several ticks on {text}; name one, like {first}",
            job.name()
        ))),
    }
}
