//! What an operator's action does to a record. None of it needs the job list: the store never
//! says what to run, only when.

use super::{Draft, MOST_OWED};
use crate::model::{Acted, Owed, Pause, Work};
use crate::time::Time;

pub(super) const ACTIONS_KEPT: usize = 10;

/// Notes who did what, and has the nodes look at the record.
pub fn sign(draft: &mut Draft, by: &str, what: String, sets_pause: bool, now: Time) {
    let actions = &mut draft.record.actions;
    actions.drain(..actions.len().saturating_sub(ACTIONS_KEPT - 1));
    actions.push(Acted { at: now, by: by.into(), what, sets_pause });
    draft.announce = true;
}

/// Owes a tick of its own, at the moment of the request, and returns it.
pub fn trigger(draft: &mut Draft, by: &str, now: Time) -> Result<Time, String> {
    let record = &draft.record;
    let taken = |tick: Time| {
        // Whole seconds are left to the schedule.
        Time::from_second(tick.second()) == tick
            || record.summary.last_tick == tick
            || record.pending().any(|(work, _)| work.tick == tick)
    };
    let tick = (now.0 / 1_000..).map(|millis| Time(millis * 1_000)).find(|&tick| !taken(tick));
    let tick = tick.expect("finitely many ticks are taken");
    request(draft, Work::first(tick), None, by, now)?;
    Ok(tick)
}

/// Owes `attempt` of a past tick.
pub fn rerun(
    draft: &mut Draft,
    tick: Time,
    attempt: u32,
    by: &str,
    now: Time,
) -> Result<(), String> {
    check_not_pending(draft, tick, tick)?;
    request(draft, Work { attempt, ..Work::first(tick) }, None, by, now)
}

/// Owes every tick of the schedule in each of `runs`, both ends included.
pub fn backfill(
    draft: &mut Draft,
    runs: &[(Time, Time)],
    by: &str,
    now: Time,
) -> Result<(), String> {
    for &(first, last) in runs {
        check_not_pending(draft, first, last)?;
        let through = (first < last).then(|| (last, draft.record.schedule.clone()));
        request(draft, Work::first(first), through, by, now)?;
    }
    Ok(())
}

/// Asking twice, as two people woken by one alert will, must not run a tick twice.
fn check_not_pending(draft: &Draft, first: Time, last: Time) -> Result<(), String> {
    let mut pending = draft.record.pending().map(|(work, to)| (work.tick, to));
    match pending.find(|&(from, to)| from <= last && first <= to) {
        Some((from, _)) => {
            Err(format!("the tick at {} is already running or waiting to", from.max(first)))
        }
        None => Ok(()),
    }
}

fn request(
    draft: &mut Draft,
    work: Work,
    through: Option<(Time, String)>,
    by: &str,
    now: Time,
) -> Result<(), String> {
    if draft.record.owed.len() >= MOST_OWED {
        return Err(format!("{MOST_OWED} attempts of this job are already waiting"));
    }
    let work = Work { requested_by: Some(by.into()), ..work };
    draft.record.owed.push(Owed { work, not_before: now, through });
    Ok(())
}

pub fn pause(draft: &mut Draft, by: &str, reason: Option<&str>, with_all: bool, now: Time) {
    let since = draft.record.paused.as_ref().map_or(now, |pause| pause.since);
    draft.record.paused =
        Some(Box::new(Pause { by: by.into(), reason: reason.map(Into::into), since, with_all }));
}

/// Asks the holder to stop its attempt, and with `waiting` withdraws all that is owed.
pub fn cancel(draft: &mut Draft, waiting: bool, by: &str) -> Result<(), String> {
    let record = &mut draft.record;
    match (&mut record.lease, record.owed.is_empty()) {
        (Some(lease), _) => lease.cancelled_by = Some(by.into()),
        (None, true) => return Err("it is not running".into()),
        (None, false) if !waiting => {
            return Err("it is not running; --all cancels the attempts that are waiting".into());
        }
        (None, false) => {}
    }
    if waiting {
        record.withdrawn.extend(record.owed.drain(..).map(|owed| (owed, by.into())));
    }
    Ok(())
}
