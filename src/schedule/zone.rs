//! Time zones, and what daylight saving does to a rule.
//!
//! All times here are whole seconds: an *instant* since the Unix epoch, or a *civil* time, which
//! is an instant plus the zone's offset.

use super::dialect::Rule;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};
use std::sync::LazyLock;

/// The bundled database, not the host's, so that all nodes agree.
static ZONES: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);

pub fn find_zone(name: &str) -> Result<TimeZone, String> {
    let name = name.trim();
    ZONES.get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        let wanted = name.to_lowercase().replace(' ', "_");
        let distance = |known: &String| {
            let known = known.to_lowercase();
            let city = known.rsplit('/').next().unwrap_or_default();
            strsim::osa_distance(&known, &wanted).min(strsim::osa_distance(city, &wanted))
        };
        let nearest = ZONES.available().map(|known| known.to_string()).min_by_key(distance);
        match nearest.filter(|known| distance(known) <= wanted.len() / 4) {
            Some(known) => format!("unknown time zone `{name}`; did you mean `{known}`?"),
            None => format!("unknown time zone `{name}`; use an IANA name, like `Europe/Berlin`"),
        }
    })
}

/// A change of a zone's offset.
pub struct Transition {
    pub at: i64,
    pub before: i64,
    pub after: i64,
}

impl Transition {
    /// The instant from which every rule reads the clock plainly again.
    pub fn settled(&self) -> i64 {
        self.at + (self.before - self.after).max(1)
    }
}

fn timestamp(instant: i64) -> Timestamp {
    Timestamp::from_second(instant).unwrap_or(Timestamp::MAX)
}

pub fn offset_at(zone: &TimeZone, instant: i64) -> i64 {
    zone.to_offset(timestamp(instant)).seconds().into()
}

pub fn last_transition(zone: &TimeZone, instant: i64) -> Option<Transition> {
    let at = zone.preceding(timestamp(instant + 1)).next()?.timestamp().as_second();
    Some(Transition { at, before: offset_at(zone, at - 1), after: offset_at(zone, at) })
}

pub fn next_transition(zone: &TimeZone, instant: i64) -> Option<i64> {
    Some(zone.following(timestamp(instant)).next()?.timestamp().as_second())
}

pub fn datetime(civil: i64) -> DateTime {
    Offset::UTC.to_datetime(timestamp(civil))
}

/// The rule's first tick at or after the instant `from`.
///
/// Civil time is searched one stretch of constant offset at a time, so a wildcard rule skips a
/// gap and runs in both passes of a fold. A fixed time runs at the gap's end, and in the first pass.
pub fn first_tick(rule: &Rule, zone: &TimeZone, mut from: i64) -> Option<i64> {
    // From where the last search began to what it found, so that a far tick is searched for once.
    let mut searched = None::<std::ops::RangeInclusive<i64>>;
    loop {
        let offset = offset_at(zone, from);
        let mut civil = from + offset;
        if rule.fixed_time
            && let Some(transition) = last_transition(zone, from)
            && from < transition.settled()
        {
            civil = transition.at + transition.before;
        }
        let found = match searched.as_ref().filter(|range| range.contains(&civil)) {
            Some(range) => *range.end(),
            None => {
                let found = rule.cron.find_next_occurrence(&datetime(civil), true).ok()?;
                *searched.insert(civil..=Offset::UTC.to_timestamp(found).ok()?.as_second()).end()
            }
        };
        let tick = from.max(found - offset);
        match next_transition(zone, from) {
            Some(transition) if tick >= transition => from = transition,
            _ => return Some(tick),
        }
    }
}
