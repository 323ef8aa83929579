//! Reads a host's times by our own clock, without trusting that the two agree.

use std::collections::VecDeque;
use std::time::Duration;

/// Few enough that drift among them is far below a round trip.
const READINGS_KEPT: usize = 8;

#[derive(Default)]
pub struct HostClock {
    /// Round trips, and how far the host's clock was ahead of ours, in nanoseconds.
    readings: VecDeque<(Duration, i128)>,
}

impl HostClock {
    /// The host read its clock, as `read`, at some time between the other two.
    pub fn note(&mut self, asked: Duration, read: u64, answered: Duration) {
        if self.readings.len() == READINGS_KEPT {
            self.readings.pop_front();
        }
        let round_trip = answered.saturating_sub(asked);
        let ahead = i128::from(read) - (asked + round_trip / 2).as_nanos() as i128;
        self.readings.push_back((round_trip, ahead));
    }

    pub fn wants_readings(&self) -> bool {
        self.readings.len() < READINGS_KEPT / 2
    }

    /// The quickest round trip leaves the least doubt. Nothing happens after its report has `arrived`.
    pub fn ours(&self, theirs: u64, arrived: Duration) -> Duration {
        let Some((_, ahead)) = self.readings.iter().min() else { return arrived };
        Duration::from_nanos((i128::from(theirs) - ahead).max(0) as u64).min(arrived)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_on_hosts_an_hour_apart_fall_in_their_true_order() {
        let ms = Duration::from_millis;
        let times = [(3_600_000, 500), (7_200_000, 490)].map(|(ahead, happened)| {
            let theirs = |ours: u64| (ours + ahead) * 1_000_000;
            let mut clock = HostClock::default();
            clock.note(ms(100), theirs(101), ms(102));
            // An answer that was held up on its way back would mislead by 100 ms.
            clock.note(ms(200), theirs(201), ms(402));
            clock.ours(theirs(happened), ms(900))
        });
        assert_eq!(times, [ms(500), ms(490)]);
    }
}
