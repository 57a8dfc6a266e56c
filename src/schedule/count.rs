//! Counts ticks a day at a time, so that a year of one-second ticks is cheap to account for.

use super::dialect::Rule;
use super::{Kind, Schedule, zone};
use crate::time::Time;
use jiff::civil::Date;
use std::collections::HashMap;
use std::ops::Range;

const DAY: i64 = 86_400;
/// Up to this many ticks, walking them is cheaper than arithmetic.
const FEW: usize = 4;

impl Schedule {
    /// The number of ticks later than `after`, up to and including `through`.
    pub fn count(&self, after: Time, through: Time) -> u64 {
        let few = self.ticks_after(after).take_while(|&tick| tick <= through).take(FEW).count();
        if few < FEW {
            return few as u64;
        }
        let (mut from, end) = (after.second() + 1, through.second() + 1);
        let mut total = 0;
        while from < end {
            let unsettled = zone::last_transition(&self.zone, from)
                .map(|transition| transition.settled())
                .filter(|&settled| from < settled);
            let until = unsettled.or_else(|| zone::next_transition(&self.zone, from));
            let until = until.map_or(end, |until| until.min(end));
            total += if unsettled.is_some() {
                let ticks = self.ticks_after(Time::from_second(from - 1));
                ticks.take_while(|tick| tick.second() < until).count() as u64
            } else {
                self.count_at_one_offset(from..until)
            };
            from = until;
        }
        total
    }

    fn count_at_one_offset(&self, instants: Range<i64>) -> u64 {
        let offset = zone::offset_at(&self.zone, instants.start);
        let (start, end) = (instants.start + offset, instants.end + offset);
        let mut counted: HashMap<(Vec<usize>, Range<i64>), u64> = HashMap::new();
        let mut total = 0;
        for midnight in (start.div_euclid(DAY)..=(end - 1).div_euclid(DAY)).map(|day| day * DAY) {
            let date = zone::datetime(midnight).date();
            if self.skip_dates.binary_search(&date).is_ok() {
                continue;
            }
            let seconds = (start - midnight).max(0)..(end - midnight).min(DAY);
            total += match &self.kind {
                Kind::Every(period) => {
                    let before = |second: i64| (midnight + second - offset - 1).div_euclid(*period);
                    (before(seconds.end) - before(seconds.start)) as u64
                }
                Kind::Calendar(rules) => {
                    let today = (0..rules.len()).filter(|&i| fires_on(&rules[i], date)).collect();
                    *counted.entry((today, seconds)).or_insert_with_key(|(today, seconds)| {
                        count_in_day(today.iter().map(|&i| &rules[i]), seconds)
                    })
                }
                Kind::Reboot | Kind::Passive => 0,
            };
        }
        total
    }
}

fn fires_on(rule: &Rule, date: Date) -> bool {
    let pattern = &rule.cron.pattern;
    let (year, month, day) = (date.year().into(), date.month() as u32, date.day() as u32);
    let weekday = date.weekday().to_sunday_zero_offset() as u32;
    let weekday = croner::Weekday::from_days_from_sunday(weekday);
    pattern.year_match(year).unwrap_or(false)
        && pattern.month_match(month).unwrap_or(false)
        && pattern.day_match(year, month, day, weekday).unwrap_or(false)
}

fn count_in_day<'a>(rules: impl Iterator<Item = &'a Rule>, seconds: &Range<i64>) -> u64 {
    let mut seconds_of_minute = [0u64; 24 * 60];
    for pattern in rules.map(|rule| &rule.cron.pattern) {
        let mask = pattern.seconds.values().iter().fold(0, |mask, second| mask | 1 << second);
        let minutes = pattern.minutes.values();
        for hour in pattern.hours.values() {
            for minute in &minutes {
                seconds_of_minute[usize::from(hour * 60 + minute)] |= mask;
            }
        }
    }
    let in_range = |(minute, mask): (i64, u64)| {
        let below = |second: i64| (1u64 << (second - minute * 60).clamp(0, 60)) - 1;
        u64::from((mask & below(seconds.end) & !below(seconds.start)).count_ones())
    };
    (0..).zip(seconds_of_minute).map(in_range).sum()
}
