//! Times a rank's steps, and averages the times over the ranks. They travel with a step's counts,
//! so each report covers the stretch from one all-reduce to the next.

use std::collections::BTreeMap;

use anyhow::Result;
use coord_model::{Stopwatch, Work};

use crate::trainer::Joined;

impl Joined<'_> {
    /// In a profile, waits for the device and charges the time since the last lap to `work`.
    pub fn lap(&mut self, work: Work) -> Result<()> {
        let Some(stopwatch) = self.stopwatch else { return Ok(()) };
        self.replica.backend.wait().map(|()| stopwatch.lap(work))
    }

    /// Nanoseconds for each kind of work, or nothing until the stopwatch runs.
    pub fn take_laps(&mut self) -> Vec<u64> {
        let laps = self.stopwatch.iter_mut().flat_map(Stopwatch::take);
        laps.map(|spent| spent.as_nanos() as u64).collect()
    }

    /// A generation's first step is not timed, since it warms up caches and connections.
    pub fn start_stopwatch(&mut self) {
        if self.job.profile {
            self.stopwatch.get_or_insert_with(Stopwatch::start);
        }
    }
}

/// From the sums of all ranks' laps, of one pass after another.
pub fn mean_seconds(laps: &[u64], world_size: usize) -> BTreeMap<String, f64> {
    let mut seconds = BTreeMap::new();
    for (&name, &sum) in Work::NAMES.iter().cycle().zip(laps).filter(|(_, sum)| **sum > 0) {
        *seconds.entry(name.to_owned()).or_default() += (sum / world_size as u64) as f64 / 1e9;
    }
    seconds
}
