//! The part of a job's status that says what it is doing, how fast, and where its time has gone.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Starting,
    Training,
    Evaluating,
    Saving,
    /// The ranks regroup, or wait for others.
    Recovering,
    /// A step has taken far longer than the ones before it.
    Stalled,
    /// The status is out of date. Only its readers say this.
    Unknown,
}

impl fmt::Display for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Of recent steps, without the evaluations and checkpoints between them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    pub tokens_per_second: f64,
    pub step_seconds: f64,
    pub model_flops_per_second: f64,
    /// That as a share of the cards' peak.
    pub mfu: Option<f64>,
}

/// Seconds of wall time, over all launches of a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSpent {
    pub starting: f64,
    /// Steps that were lost count as recovering.
    pub training: f64,
    pub evaluating: f64,
    pub saving: f64,
    pub recovering: f64,
}

impl TimeSpent {
    pub fn add(&mut self, activity: Activity, seconds: f64) {
        *match activity {
            Activity::Starting => &mut self.starting,
            Activity::Training => &mut self.training,
            Activity::Evaluating => &mut self.evaluating,
            Activity::Saving => &mut self.saving,
            Activity::Recovering | Activity::Stalled | Activity::Unknown => &mut self.recovering,
        } += seconds;
    }

    pub fn parts(&self) -> [(Activity, f64); 5] {
        [
            (Activity::Training, self.training),
            (Activity::Evaluating, self.evaluating),
            (Activity::Saving, self.saving),
            (Activity::Recovering, self.recovering),
            (Activity::Starting, self.starting),
        ]
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().map(|(_, seconds)| seconds).sum()
    }
}
