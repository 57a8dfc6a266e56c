//! Moves the cursor. Every tick that it passes becomes owed or gets an outcome, in the same draft.

use super::draft::Ticks;
use super::{Draft, MOST_OWED};
use crate::model::{CatchUp, JobDef, Outcome, Overlap, Owed, Record, Work};
use crate::schedule::Schedule;
use crate::time::Time;
use std::time::Duration;

/// A tick that is started within this time, and before the next one, is not a catch-up.
const ON_TIME: Duration = Duration::from_secs(60);
/// `overlap = "queue"` holds this many ticks, unless `catch_up = "all"` asks for every one.
const LONGEST_QUEUE: u64 = 1_000;
/// A cursor this far ahead of the clock means that the clock has gone back.
pub(super) const CLOCK_WENT_BACK: Duration = Duration::from_secs(10);

/// Runs `read` on the schedule that `text` stands for, which is the job's own unless it changed.
pub(super) fn with_schedule<T>(
    job: &JobDef,
    text: &str,
    read: impl FnOnce(&Schedule) -> T,
) -> Option<T> {
    if text == job.schedule.text() {
        Some(read(&job.schedule))
    } else {
        Schedule::from_text(text).ok().map(|schedule| read(&schedule))
    }
}

pub(super) fn ticks_between(schedule: &Schedule, after: Time, through: Time) -> Option<Ticks> {
    let first = schedule.next_after(after).filter(|&first| first <= through)?;
    Some(match schedule.last_between(first, through) {
        Some(last) => Ticks { first, last, count: schedule.count(after, through) },
        None => Ticks::one(first),
    })
}

/// The oldest tick that is still open.
pub(super) fn next_tick(record: &Record, schedule: &Schedule) -> Option<Time> {
    match (schedule.next_after(record.cursor)?, record.spent) {
        (tick, Some((after, through))) if tick > after => {
            schedule.next_after(through.max(record.cursor))
        }
        (tick, _) => Some(tick),
    }
}

/// Moves the cursor over the open ticks up to `horizon` and returns them.
fn take_open(record: &mut Record, schedule: &Schedule, horizon: Time) -> Option<Ticks> {
    if let Some((after, through)) = record.spent
        && schedule.next_after(record.cursor).is_none_or(|tick| tick > after)
    {
        (record.cursor, record.spent) = (record.cursor.max(through), None);
    }
    let horizon = record.spent.map_or(horizon, |(after, _)| horizon.min(after));
    ticks_between(schedule, record.cursor, horizon).inspect(|ticks| record.cursor = ticks.last)
}

/// Applies `catch_up` to the ticks that are due.
pub(super) fn admit(draft: &mut Draft, job: &JobDef, schedule: &Schedule, now: Time) {
    let horizon = job.horizon(now);
    let Some(open) = take_open(&mut draft.record, schedule, horizon) else { return };
    let policy = &job.policy;
    if draft.record.paused.is_some() && policy.catch_up != CatchUp::All {
        return draft.pass(job, open, Outcome::Skipped, "the job was paused", now);
    }
    let in_window = horizon - policy.catch_up_window.max(ON_TIME);
    let oldest_to_run = match policy.catch_up {
        CatchUp::All => in_window,
        CatchUp::Latest => open.last.max(in_window),
        CatchUp::None => open.last.max(horizon - ON_TIME),
    };
    if open.first >= oldest_to_run {
        return owe(draft, job, schedule, open, now);
    }
    let last_missed = oldest_to_run.just_before().min(open.last);
    if let Some(missed) = ticks_between(schedule, open.first.just_before(), last_missed) {
        let reason = match policy.catch_up {
            CatchUp::All => "no node started it within catch_up_window",
            CatchUp::Latest | CatchUp::None => "no node started it in time",
        };
        draft.pass(job, missed, Outcome::Missed, reason, now);
        if missed.first + CLOCK_WENT_BACK < horizon {
            draft.record.passed_over = Some((missed.first.just_before(), missed.last));
        }
    }
    if let Some(to_run) = ticks_between(schedule, last_missed, open.last) {
        owe(draft, job, schedule, to_run, now);
    }
}

/// Applies `overlap` to the ticks that came during an attempt which ended at `ended`.
pub(super) fn admit_overlapped(draft: &mut Draft, job: &JobDef, schedule: &Schedule, ended: Time) {
    let policy = &job.policy;
    if policy.overlap == Overlap::Replace || draft.record.paused.is_some() {
        return;
    }
    let Some(open) = take_open(&mut draft.record, schedule, job.horizon(ended)) else { return };
    if policy.overlap == Overlap::Skip {
        return draft.pass(
            job,
            open,
            Outcome::Skipped,
            "the previous attempt was still running",
            ended,
        );
    }
    if policy.catch_up == CatchUp::All {
        return owe(draft, job, schedule, open, ended);
    }
    let room = LONGEST_QUEUE.saturating_sub(count_owed(&draft.record, schedule)).min(open.count);
    let before = open.first.just_before();
    let last_queued = schedule.ticks_after(before).take(room as usize).last().unwrap_or(before);
    if room > 0 {
        owe(draft, job, schedule, Ticks { last: last_queued, count: room, ..open }, ended);
    }
    if let Some(overflow) = ticks_between(schedule, last_queued, open.last) {
        draft.pass(job, overflow, Outcome::Skipped, QUEUE_FULL, ended);
    }
}

const QUEUE_FULL: &str = "too many attempts were already waiting";

fn count_owed(record: &Record, schedule: &Schedule) -> u64 {
    record.owed.iter().map(|owed| 1 + schedule.count(owed.work.tick, owed.last_tick())).sum()
}

/// The first attempt of a tick that nobody asked for by hand.
pub(super) fn is_fresh(work: &Work) -> bool {
    work.attempt == 1 && work.requested_by.is_none()
}

fn owe(draft: &mut Draft, job: &JobDef, schedule: &Schedule, ticks: Ticks, now: Time) {
    let through = || Some((ticks.last, schedule.text().to_owned()));
    let queued = draft.record.owed.len();
    match draft.record.owed.last_mut() {
        Some(last)
            if is_fresh(&last.work)
                && last.through.as_ref().is_none_or(|(_, text)| text == schedule.text())
                && schedule.next_after(last.last_tick()) == Some(ticks.first) =>
        {
            last.through = through();
        }
        _ if queued >= MOST_OWED => draft.pass(job, ticks, Outcome::Skipped, QUEUE_FULL, now),
        _ => draft.record.owed.push(Owed {
            work: Work::first(ticks.first),
            not_before: ticks.first,
            through: if ticks.count > 1 { through() } else { None },
        }),
    }
}

/// The ticks of an owed run, up to `last`.
pub(super) fn owed_ticks(owed: &Owed, job: &JobDef, last: Time) -> Ticks {
    let (first, text) = (owed.work.tick, owed.through.as_ref().map(|(_, text)| text));
    let run = text.and_then(|text| {
        with_schedule(job, text, |schedule| ticks_between(schedule, first.just_before(), last))?
    });
    run.unwrap_or(Ticks::one(first))
}

/// Drops the ticks up to `dropped` from a run of owed ticks, and returns the rest.
pub(super) fn rest_after(owed: Owed, job: &JobDef, dropped: Time) -> Option<Owed> {
    let tick =
        with_schedule(job, &owed.through.as_ref()?.1, |schedule| schedule.next_after(dropped))??;
    rest_from(owed, tick)
}

pub(super) fn rest_from(owed: Owed, tick: Time) -> Option<Owed> {
    let (last, text) = owed.through?;
    (tick <= last).then(|| Owed {
        work: Work { tick, ..owed.work },
        not_before: owed.not_before.max(tick),
        through: (tick < last).then_some((last, text)),
    })
}

/// After the store's clock was ahead and came back, reopens the ticks that were recorded as
/// missed meanwhile. Those that were started stay spent.
pub(super) fn rewind(record: &mut Record, horizon: Time) {
    if record.spent.is_none()
        && record.cursor > horizon + CLOCK_WENT_BACK
        && let Some((after, last)) = record.passed_over.take_if(|(_, last)| *last > horizon)
    {
        record.spent = Some((last, record.cursor));
        record.cursor = after.max(horizon);
    }
}
