//! A step, and what is kept of consecutive ones.

use serde::{Deserialize, Serialize};

/// Earlier releases did not mark the first step of a launch. Among theirs, a longer gap is taken for one.
const LONGEST_UNMARKED_SECONDS: f64 = 600.0;

/// What is charted of a line of `metrics.jsonl`.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Step {
    pub step: u64,
    pub time: f64,
    pub launch_seconds: Option<f64>,
    pub loss: Option<f64>,
    pub learning_rate: Option<f64>,
    pub grad_norm: Option<f64>,
    #[serde(default)]
    pub tokens: u64,
    pub model_flops: Option<f64>,
    pub model_flops_per_second: Option<f64>,
    pub mfu: Option<f64>,
    #[serde(default)]
    pub skipped: bool,
}

/// How far the job has come by the end of a step.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Totals {
    pub step: u64,
    pub tokens: u64,
    /// Of wall time, without that between launches.
    pub microseconds: u64,
    #[serde(skip)]
    pub time: f64,
    #[serde(skip)]
    pub model_flops: f64,
    #[serde(skip)]
    pub seconds_at_peak: f64,
    #[serde(skip)]
    are_launches_marked: bool,
}

impl Totals {
    /// `None` if the step is out of order.
    pub fn after(&self, step: &Step) -> Option<Self> {
        let gap = step.time - self.time;
        let is_known =
            self.step > 0 && (self.are_launches_marked || gap <= LONGEST_UNMARKED_SECONDS);
        let since_last = if is_known { gap } else { 0.0 };
        // An axis must rise with every step.
        let microseconds =
            ((step.launch_seconds.unwrap_or(since_last) * 1e6).round() as u64).max(1);
        let flops = step.model_flops.unwrap_or(0.0);
        let at_peak =
            step.mfu.zip(step.model_flops_per_second).map(|(mfu, rate)| mfu * flops / rate);
        (step.step > self.step).then(|| Self {
            step: step.step,
            tokens: self.tokens.saturating_add(step.tokens),
            microseconds: self.microseconds.saturating_add(microseconds),
            // Any host may report a step, so the clocks' differences must not add up.
            time: if step.launch_seconds.is_some() { step.time } else { step.time.max(self.time) },
            are_launches_marked: self.are_launches_marked || step.launch_seconds.is_some(),
            model_flops: self.model_flops + flops,
            seconds_at_peak: self.seconds_at_peak + at_peak.unwrap_or(0.0),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Spread {
    sum: f64,
    count: u64,
    least: f64,
    greatest: f64,
}

impl Spread {
    fn of(value: Option<f64>) -> Self {
        // The least of NaN and a number is the number.
        let extreme = value.unwrap_or(f64::NAN);
        Self {
            sum: value.unwrap_or(0.0),
            count: value.is_some().into(),
            least: extreme,
            greatest: extreme,
        }
    }

    fn absorb(&mut self, other: &Self) {
        self.sum += other.sum;
        self.count += other.count;
        self.least = self.least.min(other.least);
        self.greatest = self.greatest.max(other.greatest);
    }

    /// The mean, the least and the greatest. All are NaN if there is no value.
    pub fn values(&self) -> [f64; 3] {
        [self.sum / self.count as f64, self.least, self.greatest]
    }
}

/// Consecutive steps. It keeps their extremes, so that one step that stands out is still seen.
#[derive(Clone, Copy)]
pub struct Span {
    pub end: Totals,
    pub loss: Spread,
    pub learning_rate: Spread,
    pub grad_norm: Spread,
    pub skipped: u64,
}

impl Span {
    pub fn new(step: &Step, end: Totals) -> Self {
        Self {
            end,
            loss: Spread::of(step.loss),
            learning_rate: Spread::of(step.learning_rate),
            grad_norm: Spread::of(step.grad_norm),
            skipped: step.skipped.into(),
        }
    }

    pub fn followed_by(mut self, next: Self) -> Self {
        self.end = next.end;
        self.skipped += next.skipped;
        self.loss.absorb(&next.loss);
        self.learning_rate.absorb(&next.learning_rate);
        self.grad_norm.absorb(&next.grad_norm);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_night_counts_only_where_the_steps_show_that_it_was_within_a_launch() {
        for (first, expected) in [(None, 8), (Some(0.0), 8 + 40_001)] {
            let time = |n: u64| (n + n / 6 * 40_000) as f64;
            let step = |n| Step {
                step: n,
                time: time(n),
                launch_seconds: first.filter(|_| n == 1),
                ..Step::default()
            };
            let end = (1..=10).try_fold(Totals::default(), |totals, n| totals.after(&step(n)));
            assert_eq!(end.unwrap().microseconds / 1_000_000, expected);
        }
    }

    #[test]
    fn hosts_whose_clocks_differ_make_a_run_no_longer() {
        let step =
            |n: u64| Step { step: n, time: n as f64 + (n % 2 * 30) as f64, ..Step::default() };
        let end = (1..=1001).try_fold(Totals::default(), |totals, n| totals.after(&step(n)));
        assert_eq!(end.unwrap().microseconds / 1_000_000, 1000);
    }
}
