//! Sums up the steps' profiles into the table that `--profile` ends with.

use std::collections::BTreeMap;
use std::fmt::Write;

use coord_job::StepMetrics;

#[derive(Default)]
pub struct Profile {
    steps: u64,
    seconds: BTreeMap<String, f64>,
}

impl Profile {
    pub fn add(&mut self, metrics: &StepMetrics) {
        self.steps += u64::from(!metrics.profile.is_empty());
        for (work, seconds) in &metrics.profile {
            *self.seconds.entry(work.clone()).or_default() += seconds;
        }
    }

    /// The dearest work comes first.
    pub fn table(&self) -> String {
        if self.steps == 0 {
            return "--profile has nothing to show: it leaves out the first step. Train for more"
                .into();
        }
        let whole: f64 = self.seconds.values().sum();
        let mut rows: Vec<_> = self.seconds.iter().map(|(work, &time)| (&**work, time)).collect();
        rows.sort_by(|left, right| right.1.total_cmp(&left.1));
        let mut text =
            format!("where a step's time went, over {} steps and all ranks:", self.steps);
        for (work, seconds) in rows.into_iter().chain([("whole step", whole)]) {
            let each = 1e3 * seconds / self.steps as f64;
            let share = 100.0 * seconds / whole;
            let _ = write!(text, "\n  {:<20}{each:>11.3} ms{share:>7.1}%", work.replace('_', " "));
        }
        text
    }
}
