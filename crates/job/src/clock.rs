//! The clock by which one process judges another's silence.

use std::time::{Duration, Instant};

/// A longer gap between two readings means that the reader itself was stopped or starved.
const LONGEST_GAP: Duration = Duration::from_millis(250);

/// Leaves out the time in which its own process did not run, and so could hear nothing. It never
/// runs fast, so a wait for someone else's lease to end is never cut short.
pub struct StallFreeClock {
    last_reading: Instant,
    elapsed: Duration,
}

impl StallFreeClock {
    pub fn start() -> Self {
        Self { last_reading: Instant::now(), elapsed: Duration::ZERO }
    }

    pub fn now(&mut self) -> Duration {
        let reading = Instant::now();
        self.elapsed += (reading - self.last_reading).min(LONGEST_GAP);
        self.last_reading = reading;
        self.elapsed
    }
}
