//! The two clocks, kept apart by type, and durations as people write them.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SpanRelativeTo, Timestamp};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of the store's clock, in microseconds since the Unix epoch. It decides what is due
/// and what has expired.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64);

/// A reading of this machine's uptime, suspend included, in microseconds. It bounds how long a
/// lease is trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub i64);

pub const MICROS_PER_SECOND: i64 = 1_000_000;

pub fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

macro_rules! clock_arithmetic {
    ($clock:ident) => {
        impl $clock {
            pub const NEVER: $clock = $clock(i64::MAX);

            /// The time from `earlier` to `self`, or zero if that is negative.
            pub fn since(self, earlier: $clock) -> Duration {
                Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
            }
        }

        impl Add<Duration> for $clock {
            type Output = $clock;
            fn add(self, duration: Duration) -> $clock {
                $clock(self.0.saturating_add(micros(duration)))
            }
        }

        impl Sub<Duration> for $clock {
            type Output = $clock;
            fn sub(self, duration: Duration) -> $clock {
                $clock(self.0.saturating_sub(micros(duration)))
            }
        }
    };
}
clock_arithmetic!(Time);
clock_arithmetic!(Moment);

impl Time {
    pub fn from_second(second: i64) -> Time {
        Time(second.saturating_mul(MICROS_PER_SECOND))
    }

    pub fn second(self) -> i64 {
        self.0.div_euclid(MICROS_PER_SECOND)
    }

    /// The bound that makes "after" include `self`.
    pub fn just_before(self) -> Time {
        Time(self.0 - 1)
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl From<Timestamp> for Time {
    fn from(timestamp: Timestamp) -> Time {
        Time(timestamp.as_microsecond())
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.timestamp(), f)
    }
}

impl fmt::Debug for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// No duration may be longer, so that sums of them stay far from overflow.
pub const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Reads `90s`, `1h30m`, `2 hours` or `7d`. The error says what to write instead.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!(
            "`{text}` needs a unit: write \"{text}s\", \"{text}m\" or \"{text}h\""
        ));
    }
    let span: jiff::Span = text.to_lowercase().parse().map_err(|_| {
        format!("`{text}` is not a duration: write it like \"90s\", \"1h30m\" or \"7d\"")
    })?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| {
        format!("`{text}` has no fixed length: write months and years as days, like \"30d\"")
    })?;
    match Duration::try_from(signed) {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Ok(_) => Err(format!("`{text}` is longer than the limit of 100 years")),
        Err(_) => Err(format!("`{text}` is negative")),
    }
}

/// Writes a duration the way [`parse_duration`] reads it, to the millisecond.
pub fn format_duration(duration: Duration) -> String {
    const UNITS: [(&str, u128); 5] =
        [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)];
    let mut left = duration.as_millis();
    let mut text = String::new();
    for (unit, size) in UNITS {
        if left >= size {
            text += &format!("{}{unit}", left / size);
            left %= size;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

/// Reads an instant, a time of day in `zone`, or a whole date in `zone`. Returns its first and last
/// moment.
pub fn parse_time(text: &str, zone: &TimeZone) -> Result<(Time, Time), String> {
    let text = text.trim();
    if let Ok(instant) = text.parse::<Timestamp>() {
        return Ok((instant.into(), instant.into()));
    }
    let invalid = || {
        format!(
            "`{text}` is not a time: write 2027-03-14T07:00:00Z, \"2027-03-14 08:00\" or 2027-03-14"
        )
    };
    let civil: DateTime = text.parse().map_err(|_| invalid())?;
    let instant = |civil| zone.to_timestamp(civil).map(Time::from).map_err(|_| invalid());
    match text.contains(['T', 't', ' ']) {
        true if zone.to_ambiguous_timestamp(civil).is_ambiguous() => Err(format!(
            "daylight saving skips or repeats {text} in this zone; write it with its offset, or in UTC with a Z"
        )),
        true => Ok((instant(civil)?, instant(civil)?)),
        false => {
            Ok((instant(civil)?, instant(civil.tomorrow().map_err(|_| invalid())?)?.just_before()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        for (text, millis) in [
            ("90s", 90_000),
            ("1h30m", 5_400_000),
            ("1h 30m", 5_400_000),
            ("2 hours", 7_200_000),
            (" 2 Hours ", 7_200_000),
            ("1.5h", 5_400_000),
            ("5 min", 300_000),
            ("7d", 604_800_000),
            ("1w", 604_800_000),
            ("250ms", 250),
        ] {
            let duration = Duration::from_millis(millis);
            assert_eq!(parse_duration(text), Ok(duration), "{text}");
            assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }
    }

    #[test]
    fn unclear_durations_name_the_fix() {
        for (text, hint) in [
            ("30", "needs a unit"),
            ("1 month", "no fixed length"),
            ("-5s", "negative"),
            ("soon", "not a duration"),
            ("40000d", "100 years"),
        ] {
            assert!(parse_duration(text).unwrap_err().contains(hint), "{text}");
        }
    }
}
