//! The store's clock, as estimated from its replies. The wall clock is never read.

use crate::time::{Moment, Time};

/// A correction of more than this many microseconds is a jump. Less is drift, which the margin on
/// every lease covers.
const JUMP: i64 = 50_000;

#[derive(Default)]
pub struct StoreClock {
    /// Store time minus uptime. It errs towards being behind, so nothing starts early.
    offset: Option<i64>,
    steady_since: Time,
    has_jumped: bool,
}

impl StoreClock {
    pub fn at(&self, moment: Moment) -> Time {
        Time(moment.0.saturating_add(self.offset.unwrap_or(0)))
    }

    pub fn when(&self, time: Time) -> Moment {
        Moment(time.0.saturating_sub(self.offset.unwrap_or(0)))
    }

    pub fn steady_since(&self) -> Time {
        self.steady_since
    }

    pub fn has_jumped(&self) -> bool {
        self.has_jumped
    }

    /// Takes a reading that the store made between `sent` and `received`. Returns the size of the
    /// jump in microseconds, if the reading shows one.
    pub fn observe(&mut self, sent: Moment, reading: Time, received: Moment) -> Option<i64> {
        let (least, most) = (reading.0 - received.0, reading.0 - sent.0);
        let old = self.offset;
        // An estimate that has drifted ahead goes well back, or claims would keep arriving too early.
        let new = match old {
            Some(old) if old <= most => old.max(least),
            Some(old) if old <= most + JUMP => least.max(old - JUMP),
            _ => least,
        };
        self.offset = Some(new);
        let jump = old.map(|old| new - old).filter(|jump| jump.abs() > JUMP);
        self.has_jumped |= jump.is_some();
        if old.is_none() || jump.is_some() {
            self.steady_since = self.at(received);
        }
        jump
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    #[test]
    fn a_slow_reply_does_not_move_the_estimate() {
        let mut clock = StoreClock::default();
        clock.observe(Moment(0), Time(100 * SECOND), Moment(1_000));
        assert_eq!(clock.observe(Moment(SECOND), Time(101 * SECOND), Moment(9 * SECOND)), None);
        assert_eq!(clock.at(Moment(10 * SECOND)), Time(110 * SECOND - 1_000));
        assert_eq!(clock.steady_since(), Time(100 * SECOND));
    }

    #[test]
    fn a_jump_either_way_ends_the_steady_time() {
        for jump in [3_600 * SECOND, -SECOND] {
            let mut clock = StoreClock::default();
            clock.observe(Moment(0), Time(100 * SECOND), Moment(0));
            let reading = Time(105 * SECOND + jump);
            assert_eq!(clock.observe(Moment(5 * SECOND), reading, Moment(5 * SECOND)), Some(jump));
            assert_eq!(clock.steady_since(), reading);
        }
    }
}
