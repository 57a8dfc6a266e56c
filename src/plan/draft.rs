//! A record being edited, with the history entries that must be stored in the same step.

use super::alarm;
use crate::model::{Entry, JobDef, Outcome, Record, Signal, Streak};
use crate::time::Time;

/// Signals beyond this many push out the oldest.
pub(super) const MOST_SIGNALS: usize = 1_000;
/// For each dependant.
const RELAYED_KEPT: usize = 4;
/// Shrinking `history` deletes at most this many entries in one write.
const MOST_TRIMMED: u64 = 100;

#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub record: Record,
    /// History entries by number; `None` deletes one.
    pub entries: Vec<(u64, Option<Entry>)>,
    /// Output to store, under the count of attempts at its grant; empty deletes it.
    pub outputs: Vec<(u64, Vec<u8>)>,
    /// Outcomes that this draft records and no running attempt reports, for logs and metrics.
    pub news: Vec<Entry>,
    /// Other nodes cannot foresee this change from the schedule, and must be told.
    pub announce: bool,
    /// This write grants a lease, so its stamp is the new fencing token.
    pub grants: bool,
}

/// Consecutive ticks of one schedule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticks {
    pub first: Time,
    pub last: Time,
    pub count: u64,
}

impl Ticks {
    pub fn one(tick: Time) -> Ticks {
        Ticks { first: tick, last: tick, count: 1 }
    }

    /// An entry that speaks for all of them, and of no attempt.
    pub fn entry(&self, outcome: Outcome, reason: &str, now: Time) -> Entry {
        Entry {
            tick: self.first,
            outcome,
            finished_at: now,
            reason: Some(reason.into()),
            run_of: (self.count > 1).then_some((self.count, self.last)),
            attempt: None,
        }
    }
}

impl Draft {
    pub fn of(record: Record) -> Draft {
        Draft { record, ..Draft::default() }
    }

    /// Adds an entry to the history and returns its number.
    pub(super) fn log(&mut self, job: &JobDef, entry: Entry) -> u64 {
        self.report(job, &entry);
        self.log_unreported(job.policy.history, entry)
    }

    pub(super) fn log_unreported(&mut self, kept: u64, entry: Entry) -> u64 {
        let number = self.append(kept, entry.outcome);
        self.write(number, entry);
        number
    }

    /// Adds an entry for outcomes that the summary already counts and that were already reported.
    pub(super) fn stand_in(&mut self, job: &JobDef, entry: Entry) {
        let summary = self.record.summary.clone();
        self.log_unreported(job.policy.history, entry);
        self.record.summary = summary;
    }

    /// Replaces an entry, if it is still kept.
    pub(super) fn correct(&mut self, job: &JobDef, number: u64, entry: Entry) {
        self.report(job, &entry);
        if number + 1 == self.record.history.end {
            self.record.summary.pop();
            self.record.summary.push(entry.outcome);
        }
        if self.record.history.contains(&number) {
            self.write(number, entry);
        }
    }

    /// Accounts for ticks that will never start. They join the last entry if it says the same.
    pub(super) fn pass(
        &mut self,
        job: &JobDef,
        ticks: Ticks,
        outcome: Outcome,
        reason: &str,
        now: Time,
    ) {
        let entry = |first, count| Ticks { first, count, ..ticks }.entry(outcome, reason, now);
        let news = entry(ticks.first, ticks.count);
        self.report(job, &news);
        self.news.push(news);
        let follows = job.schedule.next_after(self.record.summary.last_tick) == Some(ticks.first);
        let streak = match self.record.streak.take() {
            Some(streak) if follows && streak.outcome == outcome && streak.reason == reason => {
                Streak { count: streak.count + ticks.count, ..*streak }
            }
            _ => {
                self.append(job.policy.history, outcome);
                Streak { first: ticks.first, count: ticks.count, outcome, reason: reason.into() }
            }
        };
        self.write(self.record.history.end - 1, entry(streak.first, streak.count));
        self.record.streak = Some(Box::new(streak));
    }

    fn append(&mut self, kept: u64, outcome: Outcome) -> u64 {
        let history = &mut self.record.history;
        history.end += 1;
        let start =
            history.end.saturating_sub(kept).clamp(history.start, history.start + MOST_TRIMMED);
        self.entries.extend((history.start..start).map(|number| (number, None)));
        history.start = start;
        self.record.streak = None;
        self.record.summary.push(outcome);
        history.end - 1
    }

    fn write(&mut self, number: u64, entry: Entry) {
        let summary = &mut self.record.summary;
        if number + 1 == self.record.history.end {
            (summary.last_tick, summary.last_finished) = (entry.last_tick(), entry.finished_at);
        }
        match entry.outcome {
            Outcome::Succeeded => {
                summary.last_success = summary.last_success.max(Some(entry.finished_at));
                summary.failed_tick.take_if(|failed| *failed <= entry.tick);
            }
            Outcome::Skipped | Outcome::Cancelled => {}
            _ => summary.failed_tick = summary.failed_tick.max(Some(entry.last_tick())),
        }
        self.entries.retain(|(written, _)| *written != number);
        self.entries.push((number, Some(entry)));
    }

    /// Tells dependants and alert channels of a final outcome.
    fn report(&mut self, job: &JobDef, entry: &Entry) {
        if !entry.is_final() {
            return;
        }
        if entry.outcome == Outcome::Succeeded {
            super::upstream::note_success(self, entry.tick);
        }
        for dependant in job.dependants() {
            let signal =
                Signal::Ended { job: job.name.to_string(), entry: Box::new(entry.clone()) };
            self.signal(dependant, signal);
        }
        alarm::observe(self, job, entry);
    }

    pub(super) fn signal(&mut self, to: &str, signal: Signal) {
        push_bounded(&mut self.record.outbox, (to.into(), signal));
        self.announce = true;
    }

    /// Moves the signals for the job named `to` into its record.
    pub fn relay(&mut self, to: &str, receiver: &mut Draft) {
        let Record { outbox, relayed, .. } = &mut self.record;
        for (addressee, signal) in outbox.extract_if(.., |(addressee, _)| addressee == to) {
            if matches!(signal, Signal::Ended { .. }) {
                relayed.push((addressee, signal.clone()));
            }
            push_bounded(&mut receiver.record.inbox, signal);
            receiver.announce = true;
        }
        let is_theirs = |(addressee, _): &(String, Signal)| addressee == to;
        let excess =
            relayed.iter().filter(|sent| is_theirs(sent)).count().saturating_sub(RELAYED_KEPT);
        relayed.extract_if(.., |sent| is_theirs(sent)).take(excess).for_each(drop);
    }
}

fn push_bounded<T>(signals: &mut Vec<T>, signal: T) {
    if signals.len() >= MOST_SIGNALS {
        signals.remove(0);
    }
    signals.push(signal);
}
