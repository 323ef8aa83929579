//! Shows the step, loss, speed and time left: a bar on a terminal, plain lines in a log.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use coord_job::{StepMetrics, describe_flops};
use coord_telemetry::bar;
use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// Speed is taken over this many steps.
const WINDOW: usize = 50;

pub struct Progress {
    bar: ProgressBar,
    last_step: u64,
    /// When recent steps ended, with their tokens and model FLOPs, after a first entry that marks
    /// the window's start.
    recent: VecDeque<(Instant, [f64; 2])>,
    last_line: Option<Instant>,
    /// Steps between plain lines. `None` goes by time.
    log_interval: Option<u64>,
}

impl Progress {
    pub fn new(last_step: u64, log_interval: Option<u64>) -> Self {
        let style =
            ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
        Self {
            bar: bar::new(last_step).with_style(style),
            last_step,
            recent: VecDeque::new(),
            log_interval,
            last_line: None,
        }
    }

    pub fn begin(&mut self) {
        self.recent = [(Instant::now(), [0.0; 2])].into();
    }

    /// An evaluation before the first step would make the first steps seem many times as slow.
    pub fn evaluated(&mut self) {
        if self.recent.len() == 1 {
            self.begin();
        }
    }

    /// Returns the line of progress, if one is due.
    pub fn step(&mut self, metrics: &StepMetrics) -> Option<String> {
        // Steps that orphans have trained arrive all at once, and tell nothing of the speed.
        if self.recent.is_empty() {
            return None;
        }
        let now = Instant::now();
        self.recent.push_back((now, [metrics.tokens as f64, metrics.model_flops.unwrap_or(0.0)]));
        if self.recent.len() > WINDOW + 1 {
            self.recent.pop_front();
        }
        let ([tokens_per_second, model_flops_per_second], left) = self.speed(metrics.step, now);
        let of_peak = metrics.mfu.zip(metrics.model_flops_per_second);
        let mfu = of_peak.map(|(mfu, rate)| mfu * model_flops_per_second / rate);
        let &StepMetrics { step, loss, learning_rate, .. } = metrics;
        let line = format!(
            "step {step}/{}  loss {}  {tokens_per_second:.0} tokens/s  {} left  {}",
            self.last_step,
            loss.map_or("not finite".into(), |loss| format!("{loss:.4}")),
            FormattedDuration(left),
            describe_flops(model_flops_per_second, mfu),
        );
        if !self.bar.is_hidden() {
            self.bar.set_position(step);
            self.bar.set_message(line.clone());
        }
        let is_due = match self.log_interval {
            Some(interval) => step.is_multiple_of(interval),
            None => self.last_line.is_none_or(|last| now - last >= LINE_INTERVAL),
        };
        if !is_due && step != self.last_step {
            return None;
        }
        self.last_line = Some(now);
        if self.bar.is_hidden() || self.log_interval.is_some() {
            tracing::info!(
                step,
                loss,
                learning_rate,
                tokens_per_second,
                model_flops_per_second,
                mfu,
                "{line}"
            );
        }
        Some(line)
    }

    /// Tokens and model FLOPs a second, and the time left.
    fn speed(&self, step: u64, now: Instant) -> ([f64; 2], Duration) {
        let seconds = (now - self.recent[0].0).as_secs_f64().max(1e-6);
        let done =
            |index: usize| self.recent.iter().skip(1).map(|(_, work)| work[index]).sum::<f64>();
        let steps_left = self.last_step.saturating_sub(step) as f64;
        let left = steps_left * seconds / (self.recent.len() - 1).max(1) as f64;
        (
            [0, 1].map(|index| done(index) / seconds),
            Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX),
        )
    }

    /// Leaves the bar's last state on the terminal.
    pub fn end(&self) {
        if self.bar.position() > 0 {
            bar::keep(&self.bar);
        }
    }
}
