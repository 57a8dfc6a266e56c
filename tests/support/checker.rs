//! Judges Once, Alone, Accounted and Fenced from a ledger that the jobs keep outside the store.
//! The simulation, the chaos run and the scenario tests all use it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;

const SECOND: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start,
    /// Still at work.
    Beat,
    Succeed,
    Fail,
}

/// Times are microseconds since the Unix epoch. `at` is on a clock that nothing skews.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub step: Step,
    pub at: i64,
    pub job: String,
    pub tick: i64,
    pub attempt: u32,
    pub token: i64,
    pub node: String,
    pub key: String,
}

/// What a job's settings allow.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub job: String,
    /// It is due at every multiple of this many seconds.
    pub period: i64,
    pub idempotent: bool,
    pub retries: u32,
    pub lock: Option<String>,
}

/// An entry of the store's history.
#[derive(Clone, Debug)]
pub struct Recorded {
    pub job: String,
    pub first: i64,
    pub last: i64,
    pub outcome: String,
    pub token: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    Once,
    Alone,
    Accounted,
    Fenced,
}

pub struct Violation(pub Promise, pub String);

impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "VIOLATION of {:?}: {}", self.0, self.1)
    }
}

impl Rules {
    pub fn every(job: &str, period: i64) -> Rules {
        Rules { job: job.into(), period, ..Rules::default() }
    }
}

pub fn micros(time: &str) -> i64 {
    time.parse::<jiff::Timestamp>()
        .unwrap_or_else(|_| panic!("{time} is not a time"))
        .as_microsecond()
}

impl Event {
    /// Reads `STEP AT JOB TICK ATTEMPT TOKEN NODE KEY`.
    pub fn parse(line: &str) -> Option<Event> {
        let [step, at, job, tick, attempt, token, node, key] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let steps = [
            ("start", Step::Start),
            ("beat", Step::Beat),
            ("succeed", Step::Succeed),
            ("fail", Step::Fail),
        ];
        Some(Event {
            step: steps.iter().find(|(name, _)| *name == step)?.1,
            at: at.parse().ok()?,
            job: job.into(),
            tick: micros(tick),
            attempt: attempt.parse().ok()?,
            token: token.parse().ok()?,
            node: node.into(),
            key: key.into(),
        })
    }
}

struct Attempt<'a> {
    start: &'a Event,
    last: &'a Event,
}

/// Every tick in `due` must be in `history`, or in the ledger if `history_may_be_lost`.
pub fn judge(
    rules: &[Rules],
    ledger: &[Event],
    history: &[Recorded],
    due: std::ops::Range<i64>,
    history_may_be_lost: bool,
) -> Vec<Violation> {
    let mut attempts: BTreeMap<&str, Vec<Attempt>> = BTreeMap::new();
    let mut ordered: Vec<&Event> = ledger.iter().collect();
    ordered.sort_by_key(|event| event.at);
    for event in ordered {
        let of_job = attempts.entry(&event.job).or_default();
        match of_job
            .iter_mut()
            .rev()
            .find(|attempt| event.step != Step::Start && attempt.start.token == event.token)
        {
            Some(attempt) => attempt.last = event,
            None => of_job.push(Attempt { start: event, last: event }),
        }
    }
    let mut recorded: BTreeMap<&str, Vec<&Recorded>> = BTreeMap::new();
    history.iter().for_each(|entry| recorded.entry(&entry.job).or_default().push(entry));
    let mut violations = Vec::new();
    let mut exclusive: BTreeMap<&str, Vec<&Attempt>> = BTreeMap::new();
    for rules in rules {
        let attempts = attempts.get(&*rules.job).map_or(&[][..], Vec::as_slice);
        once(rules, attempts, &mut violations);
        let history = recorded.get(&*rules.job).map_or(&[][..], Vec::as_slice);
        accounted(rules, attempts, history, &due, history_may_be_lost, &mut violations);
        exclusive.entry(rules.lock.as_deref().unwrap_or(&rules.job)).or_default().extend(attempts);
    }
    for mut attempts in exclusive.into_values() {
        attempts.sort_by_key(|attempt| (attempt.start.at, attempt.start.token));
        for (earlier, later) in attempts.iter().zip(attempts.iter().skip(1)) {
            if earlier.last.at > later.start.at {
                violations.push(Violation(
                    Promise::Alone,
                    format!("{:?} came after {:?}", earlier.last, later.start),
                ));
            }
            if earlier.start.token >= later.start.token {
                violations.push(Violation(
                    Promise::Fenced,
                    format!("{:?} followed {:?}", later.start, earlier.start),
                ));
            }
        }
    }
    violations
}

fn once(rules: &Rules, attempts: &[Attempt], violations: &mut Vec<Violation>) {
    let mut by_tick: BTreeMap<i64, &Attempt> = BTreeMap::new();
    for attempt in attempts {
        let Some(earlier) = by_tick.insert(attempt.start.tick, attempt) else { continue };
        let is_retry = earlier.last.step != Step::Succeed
            && earlier.start.attempt < attempt.start.attempt
            && attempt.start.attempt <= 1 + rules.retries;
        if !(rules.idempotent || is_retry) || earlier.start.key != attempt.start.key {
            violations.push(Violation(
                Promise::Once,
                format!("{:?} repeats {:?}", attempt.start, earlier.last),
            ));
        }
    }
}

fn accounted(
    rules: &Rules,
    attempts: &[Attempt],
    history: &[&Recorded],
    due: &std::ops::Range<i64>,
    may_be_lost: bool,
    violations: &mut Vec<Violation>,
) {
    let period = rules.period * SECOND;
    let ticks = |first: i64, last: i64| {
        ((first + period - 1) / period..=last / period).map(move |count| count * period)
    };
    let mut open: BTreeSet<i64> = ticks(due.start, due.end - 1).collect();
    let succeeded: HashSet<i64> = attempts
        .iter()
        .filter(|attempt| attempt.last.step == Step::Succeed)
        .map(|attempt| attempt.start.token)
        .collect();
    for entry in history {
        ticks(entry.first.max(due.start), entry.last.min(due.end))
            .for_each(|tick| _ = open.remove(&tick));
        if entry.outcome == "succeeded"
            && !entry.token.is_some_and(|token| succeeded.contains(&token))
        {
            violations.push(Violation(Promise::Accounted, format!("{entry:?} never happened")));
        }
    }
    attempts
        .iter()
        .filter(|_| may_be_lost)
        .for_each(|attempt| _ = open.remove(&attempt.start.tick));
    if let Some(tick) = open.first() {
        let tick = jiff::Timestamp::from_microsecond(*tick).unwrap();
        violations.push(Violation(
            Promise::Accounted,
            format!("{} ticks of {} have no outcome, from {tick}", open.len(), rules.job),
        ));
    }
}
