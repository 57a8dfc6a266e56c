//! When a job's ticks fall. No I/O and no clock: every question brings its own time.

mod count;
mod dialect;
mod zone;

pub use zone::find_zone;

use crate::time::{Time, format_duration};
use dialect::{Expression, Rule};
use jiff::civil::Date;
use jiff::tz::TimeZone;
use std::sync::Mutex;
use std::time::Duration;

const PASSIVE: &str = "after ";
const MOST_EXPRESSIONS: usize = 100;
const MOST_SKIP_DATES: usize = 1_000;
/// 4999-01-01, inside what both the cron search and the calendar can represent.
const LAST_SECOND: i64 = 95_586_048_000;

enum Kind {
    Calendar(Vec<Rule>),
    /// A period in seconds, counted from the Unix epoch.
    Every(i64),
    Reboot,
    /// No ticks of its own: other jobs give it work.
    Passive,
}

pub struct Schedule {
    kind: Kind,
    zone: TimeZone,
    /// Sorted.
    skip_dates: Vec<Date>,
    text: String,
    fingerprint: u64,
    /// The last two answers of `next_after`: jobs that share a schedule ask the same questions.
    answers: Mutex<[(Time, Time); 2]>,
}

/// What daylight saving did to a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    /// Its time was skipped, so it runs when the gap ends.
    AfterGap,
    /// Its time comes twice.
    FirstPass,
    SecondPass,
}

impl Schedule {
    pub fn new(
        expressions: &[impl AsRef<str>],
        zone: TimeZone,
        skip_dates: Vec<Date>,
    ) -> Result<Schedule, String> {
        let schedule = Schedule::parse(expressions, zone, skip_dates)?;
        if let Kind::Calendar(rules) = &schedule.kind
            && let Some(index) =
                rules.iter().position(|rule| zone::first_tick(rule, &TimeZone::UTC, 0).is_none())
        {
            return Err(format!(
                "`{}` can never fire: no such date exists; `L` as the day of month means the last day",
                expressions[index].as_ref().trim()
            ));
        }
        Ok(schedule)
    }

    fn parse(
        expressions: &[impl AsRef<str>],
        zone: TimeZone,
        mut skip_dates: Vec<Date>,
    ) -> Result<Schedule, String> {
        if expressions.is_empty() || expressions.len() > MOST_EXPRESSIONS {
            return Err(format!("a job takes 1 to {MOST_EXPRESSIONS} schedules"));
        }
        if skip_dates.len() > MOST_SKIP_DATES {
            return Err(format!("a job takes at most {MOST_SKIP_DATES} `skip_dates`"));
        }
        let mut kind = Kind::Calendar(Vec::new());
        for expression in expressions.iter().map(AsRef::as_ref) {
            match (dialect::parse(expression)?, &mut kind) {
                (Expression::Calendar(rule), Kind::Calendar(rules)) => rules.push(*rule),
                (Expression::Every(period), _) if expressions.len() == 1 => {
                    kind = Kind::Every(period.as_secs() as i64);
                }
                (Expression::Reboot, _) if expressions.len() == 1 => kind = Kind::Reboot,
                _ => return Err("`@every` and `@reboot` cannot be combined with others".into()),
            }
        }
        skip_dates.sort();
        skip_dates.dedup();
        let text = write_text(expressions, &zone, &skip_dates);
        Ok(Schedule::assemble(kind, zone, skip_dates, text))
    }

    /// The schedule of a job that runs `after` others.
    pub fn following(jobs: &[String], zone: TimeZone) -> Schedule {
        let jobs = jobs.join(", ").replace(['|', ';'], " ");
        let text = write_text(&[format!("{PASSIVE}{jobs}")], &zone, &[]);
        Schedule::assemble(Kind::Passive, zone, Vec::new(), text)
    }

    fn assemble(kind: Kind, zone: TimeZone, skip_dates: Vec<Date>, text: String) -> Schedule {
        let fingerprint = Schedule::fingerprint_of(&text);
        Schedule { kind, zone, skip_dates, text, fingerprint, answers: Mutex::default() }
    }

    pub fn fingerprint_of(text: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(text.as_bytes())
    }

    /// Reads what [`Schedule::text`] wrote.
    pub fn from_text(text: &str) -> Result<Schedule, String> {
        let mut parts = text.split('|');
        let expressions: Vec<&str> = parts.next().unwrap_or_default().split(';').collect();
        let zone = find_zone(parts.next().unwrap_or_default())?;
        if text.starts_with(PASSIVE) {
            return Ok(Schedule::assemble(Kind::Passive, zone, Vec::new(), text.into()));
        }
        let dates: Result<Vec<Date>, _> = parts.map(str::parse).collect();
        Schedule::parse(&expressions, zone, dates.map_err(|error| error.to_string())?)
    }

    /// The whole schedule in one line. Records keep it, so that any node can account for ticks
    /// of a version that it does not carry.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The expressions, with `; ` between them.
    pub fn expression(&self) -> String {
        self.text.split('|').next().unwrap_or_default().replace(';', "; ")
    }

    pub fn zone(&self) -> &TimeZone {
        &self.zone
    }

    pub fn zone_name(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    pub fn is_reboot(&self) -> bool {
        matches!(self.kind, Kind::Reboot)
    }

    pub fn date_of(&self, tick: Time) -> Date {
        self.zone.to_datetime(tick.timestamp()).date()
    }

    pub fn describe(&self) -> String {
        match &self.kind {
            Kind::Calendar(rules) => {
                rules.iter().map(|rule| rule.cron.describe()).collect::<Vec<_>>().join(" Also: ")
            }
            Kind::Every(period) => {
                let period = format_duration(Duration::from_secs(*period as u64));
                format!("Every {period}, counted from the Unix epoch.")
            }
            Kind::Reboot => "Once for each boot of a host or container.".into(),
            Kind::Passive => format!("For each tick, {}.", self.expression()),
        }
    }

    pub fn next_after(&self, after: Time) -> Option<Time> {
        let answers = *self.answers.lock().unwrap();
        if let Some((_, next)) = answers.iter().find(|(from, next)| (*from..*next).contains(&after))
        {
            return Some(*next);
        }
        let next = self.search(after.second() + 1)?;
        *self.answers.lock().unwrap() = [(after, next), answers[0]];
        Some(next)
    }

    pub fn has_tick(&self, time: Time) -> bool {
        self.next_after(time.just_before()) == Some(time)
    }

    pub fn ticks_after(&self, after: Time) -> impl Iterator<Item = Time> {
        let mut last = after;
        std::iter::from_fn(move || self.next_after(last).inspect(|&tick| last = tick))
    }

    /// The last tick later than `after`, up to and including `through`.
    pub fn last_between(&self, after: Time, through: Time) -> Option<Time> {
        let first_after = |time| self.next_after(time).filter(|&tick| tick <= through);
        let mut last = first_after(after)?;
        // Bisection: `last` is a tick, and none lies between `bound` and `through`.
        let mut bound = through;
        while let Some(next) = first_after(last) {
            let middle = Time(next.0 + (bound.0 - next.0) / 2);
            (last, bound) = first_after(middle).map_or((next, middle), |tick| (tick, bound));
        }
        Some(last)
    }

    pub fn shift_of(&self, tick: Time) -> Option<Shift> {
        let Kind::Calendar(rules) = &self.kind else { return None };
        let civil = self.zone.to_datetime(tick.timestamp());
        if !rules.iter().any(|rule| rule.cron.is_time_matching(&civil).unwrap_or(false)) {
            return Some(Shift::AfterGap);
        }
        let passes = self.zone.to_ambiguous_timestamp(civil);
        let is_first = passes.earlier().is_ok_and(|first| first == tick.timestamp());
        passes.is_ambiguous().then_some(if is_first { Shift::FirstPass } else { Shift::SecondPass })
    }

    fn search(&self, mut from: i64) -> Option<Time> {
        while from < LAST_SECOND {
            let tick = match &self.kind {
                Kind::Calendar(rules) => rules
                    .iter()
                    .filter_map(|rule| zone::first_tick(rule, &self.zone, from))
                    .min()?,
                Kind::Every(period) => ((from - 1).div_euclid(*period) + 1) * period,
                Kind::Reboot | Kind::Passive => return None,
            };
            let time = Time::from_second(tick);
            if self.skip_dates.is_empty()
                || self.skip_dates.binary_search(&self.date_of(time)).is_err()
            {
                return Some(time);
            }
            let to_midnight =
                86_400 - (tick + zone::offset_at(&self.zone, tick)).rem_euclid(86_400);
            let transition = zone::next_transition(&self.zone, tick).unwrap_or(i64::MAX);
            from = transition.min(tick + to_midnight);
        }
        None
    }
}

fn write_text(expressions: &[impl AsRef<str>], zone: &TimeZone, skip_dates: &[Date]) -> String {
    let tidy = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let expressions: Vec<String> = expressions.iter().map(|text| tidy(text.as_ref())).collect();
    let mut parts = vec![expressions.join(";"), zone.iana_name().unwrap_or("UTC").into()];
    parts.extend(skip_dates.iter().map(Date::to_string));
    parts.join("|")
}

#[cfg(test)]
mod tests;
