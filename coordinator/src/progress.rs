//! Shows the step, loss, speed and time left: a bar on a terminal, plain lines in a log.

use std::time::{Duration, Instant};

use coord_folder::status::Speed;
use coord_job::{StepMetrics, describe_flops};
use coord_telemetry::{bar, clock_time};
use indicatif::{ProgressBar, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    last_step: u64,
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
            log_interval,
            last_line: None,
        }
    }

    /// Returns the line of progress, if one is due.
    pub fn step(
        &mut self,
        metrics: &StepMetrics,
        speed: Speed,
        seconds_left: f64,
    ) -> Option<String> {
        let now = Instant::now();
        let Speed { tokens_per_second, model_flops_per_second, mfu, .. } = speed;
        let &StepMetrics { step, loss, learning_rate, .. } = metrics;
        let line = format!(
            "step {step}/{}  loss {}  {tokens_per_second:.0} tokens/s  {} left  {}",
            self.last_step,
            loss.map_or("not finite".into(), |loss| format!("{loss:.4}")),
            clock_time(seconds_left),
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
                seconds_left,
                "{line}"
            );
        }
        Some(line)
    }

    /// Leaves the bar's last state on the terminal.
    pub fn end(&self) {
        if self.bar.position() > 0 {
            bar::keep(&self.bar);
        }
    }
}
