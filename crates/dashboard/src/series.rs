//! A job's steps in bounded memory: all of them in spans that keep their extremes, and the latest
//! one by one.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize, Serializer};

/// On reaching this many spans, neighbours are merged.
const MAX_SPANS: usize = 1024;
const LATEST_STEPS: usize = 500;
/// The present speed is taken over this many steps.
const SPEED_WINDOW: usize = 50;

/// What is charted of a line of `metrics.jsonl` or `evaluations.jsonl`.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Step {
    pub step: u64,
    pub time: f64,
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

/// In JSON it is `[mean, least, greatest]`, or null if it has no value.
#[derive(Clone, Copy)]
struct Spread {
    sum: f64,
    weight: f64,
    least: f64,
    greatest: f64,
}

impl Spread {
    const EMPTY: Self =
        Self { sum: 0.0, weight: 0.0, least: f64::INFINITY, greatest: f64::NEG_INFINITY };

    fn of(value: Option<f64>, weight: f64) -> Self {
        value.map_or(Self::EMPTY, |it| Self { sum: it * weight, weight, least: it, greatest: it })
    }

    fn absorb(&mut self, other: &Self) {
        self.sum += other.sum;
        self.weight += other.weight;
        self.least = self.least.min(other.least);
        self.greatest = self.greatest.max(other.greatest);
    }

    fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

impl Serialize for Spread {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let narrow = |value: f64| (value as f32).clamp(f32::MIN, f32::MAX);
        self.mean().map(|mean| [mean, self.least, self.greatest].map(narrow)).serialize(serializer)
    }
}

/// Consecutive steps.
#[derive(Clone, Copy, Serialize)]
struct Span {
    first: u64,
    last: u64,
    /// When the last one ended.
    time: f64,
    loss: Spread,
    learning_rate: Spread,
    grad_norm: Spread,
    /// Tokens a second by the wall clock, so a pause shows as a dip.
    throughput: Spread,
    #[serde(skip)]
    model_flops_per_second: Spread,
    skipped: u64,
}

impl Span {
    fn new(step: &Step, before: Option<&Step>) -> Self {
        let before = before.filter(|before| before.step + 1 == step.step);
        let seconds = before.map_or(0.0, |before| step.time - before.time);
        let speed = (seconds > 0.0).then(|| step.tokens as f64 / seconds);
        Self {
            first: step.step,
            last: step.step,
            time: step.time,
            loss: Spread::of(step.loss, 1.0),
            learning_rate: Spread::of(step.learning_rate, 1.0),
            grad_norm: Spread::of(step.grad_norm, 1.0),
            throughput: Spread::of(speed, seconds),
            model_flops_per_second: Spread::of(
                speed.and(step.model_flops).map(|flops| flops / seconds),
                seconds,
            ),
            skipped: step.skipped.into(),
        }
    }

    fn absorb(&mut self, next: &Self) {
        self.last = next.last;
        self.time = next.time;
        self.skipped += next.skipped;
        self.loss.absorb(&next.loss);
        self.learning_rate.absorb(&next.learning_rate);
        self.grad_norm.absorb(&next.grad_norm);
        self.throughput.absorb(&next.throughput);
        self.model_flops_per_second.absorb(&next.model_flops_per_second);
    }
}

#[derive(Default, Serialize)]
pub struct Series {
    whole: Vec<Span>,
    latest: VecDeque<Span>,
    pub tokens: u64,
    #[serde(skip)]
    pub newest: Option<Step>,
    #[serde(skip)]
    count: u64,
    /// A span holds 2 to this power steps.
    #[serde(skip)]
    merges: u32,
}

#[derive(Clone, Copy, Serialize)]
pub struct Speed {
    pub tokens_per_second: f64,
    pub step_seconds: f64,
    pub model_flops_per_second: Option<f64>,
    /// That as a share of the cards' peak.
    pub mfu: Option<f64>,
}

impl Series {
    /// Returns whether the step was in order, and so was taken.
    pub fn push(&mut self, step: Step) -> bool {
        match self.newest {
            // A job that is launched again may evaluate the same step again.
            Some(newest) if newest.step == step.step => {
                let is_alone = |span: &&mut Span| span.first == step.step;
                let spans = [self.latest.back_mut(), self.whole.last_mut()].into_iter().flatten();
                spans.filter(is_alone).for_each(|span| span.loss = Spread::of(step.loss, 1.0));
                self.newest = Some(step);
                return true;
            }
            Some(newest) if newest.step > step.step => return false,
            _ => {}
        }
        let span = Span::new(&step, self.newest.as_ref());
        if self.latest.len() == LATEST_STEPS {
            self.latest.pop_front();
        }
        self.latest.push_back(span);
        match self.whole.last_mut() {
            Some(open) if !self.count.is_multiple_of(1 << self.merges) => open.absorb(&span),
            _ => {
                self.merge_if_full();
                self.whole.push(span);
            }
        }
        self.newest = Some(step);
        self.count += 1;
        self.tokens = self.tokens.saturating_add(step.tokens);
        true
    }

    fn merge_if_full(&mut self) {
        if self.whole.len() == MAX_SPANS {
            let merge = |&[mut first, second]: &[Span; 2]| {
                first.absorb(&second);
                first
            };
            self.whole = self.whole.as_chunks().0.iter().map(merge).collect();
            self.merges += 1;
        }
    }

    /// Of the last steps, leaving out any that began before `since`.
    pub fn speed(&self, since: f64) -> Option<Speed> {
        let recent = self.latest.iter().rev().take(SPEED_WINDOW);
        let timed = recent.filter(|span| span.throughput.weight > 0.0);
        let mut total = Spread::EMPTY;
        let mut flops = Spread::EMPTY;
        let mut steps = 0.0;
        for span in timed.take_while(|span| span.time - span.throughput.weight >= since) {
            total.absorb(&span.throughput);
            flops.absorb(&span.model_flops_per_second);
            steps += 1.0;
        }
        let peak = self.newest.and_then(|step| Some(step.model_flops_per_second? / step.mfu?));
        Some(Speed {
            tokens_per_second: total.mean()?,
            step_seconds: total.weight / steps,
            model_flops_per_second: flops.mean(),
            mfu: flops.mean().zip(peak).map(|(flops, peak)| flops / peak),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(step: u64, time: f64, loss: Option<f64>) -> Step {
        Step { step, time, loss, tokens: 100, skipped: loss.is_none(), ..Step::default() }
    }

    #[test]
    fn spans_cover_every_step_once_and_keep_what_stands_out() {
        let mut series = Series::default();
        let loss = |n| (n != 40_000).then_some(if n == 77_777 { 90.0 } else { 2.0 });
        let time = |n| n as f64 / 2.0 + if n >= 5000 { 99.5 } else { 0.0 };
        (1..=100_003).for_each(|n| assert!(series.push(step(n, time(n), loss(n)))));
        let spans = &series.whole;
        assert!((MAX_SPANS / 2..=MAX_SPANS).contains(&spans.len()));
        assert!(spans.windows(2).all(|pair| pair[0].last + 1 == pair[1].first));
        assert_eq!((spans[0].first, spans[spans.len() - 1].last), (1, 100_003));
        for span in spans {
            let has = |n| (span.first..=span.last).contains(&n);
            assert_eq!(span.loss.greatest, if has(77_777) { 90.0 } else { 2.0 });
            assert_eq!(span.throughput.least, if has(5000) { 1.0 } else { 200.0 });
            assert_eq!(span.skipped, u64::from(has(40_000)));
            assert!(has(77_777) || span.loss.mean() == Some(2.0));
        }
        assert_eq!(series.latest.len(), LATEST_STEPS);
    }

    #[test]
    fn the_share_of_the_peak_is_that_of_the_time_between_the_steps() {
        let mut series = Series::default();
        // Each step takes 1 s on cards with a peak of 1,000 FLOP/s, and as long again passes.
        let flops = Some(600.0);
        for n in 1..4 {
            let plain = step(n, 2.0 * n as f64, Some(1.0));
            series.push(Step {
                model_flops: flops,
                model_flops_per_second: flops,
                mfu: Some(0.6),
                ..plain
            });
        }
        let speed = series.speed(0.0).unwrap();
        assert_eq!((speed.model_flops_per_second, speed.mfu), (Some(300.0), Some(0.3)));
    }

    #[test]
    fn the_speed_leaves_out_a_pause_before_the_ranks_joined() {
        let mut series = Series::default();
        for (n, time) in [(1, 1.0), (2, 2.0), (3, 1001.0), (4, 1003.0), (5, 1005.0)] {
            series.push(step(n, time, Some(1.0)));
        }
        let speed = series.speed(1000.0).unwrap();
        assert_eq!((speed.tokens_per_second, speed.step_seconds), (50.0, 2.0));
        assert!(series.speed(1004.0).is_none());
    }
}
