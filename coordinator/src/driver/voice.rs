//! Says each of the job's lines twice: on standard error, above any bar, and in `logs/`.

use coord_job::{JobEvent, StepMetrics};

use crate::folder::Location;
use crate::folder::output::{OutputLog, Source};
use crate::progress::Progress;

/// The fields of a line in a JSON log. A line about a rank goes into that rank's file.
#[derive(Default)]
pub struct About {
    event: Option<String>,
    step: Option<u64>,
    rank: Option<u32>,
}

impl About {
    pub fn event(event: &JobEvent) -> Self {
        let kind = serde_json::to_value(event.event).unwrap_or_default();
        Self { event: kind.as_str().map(Into::into), step: Some(event.step), rank: event.rank }
    }
}

pub struct Voice {
    pub progress: Progress,
    files: OutputLog,
    is_failing: bool,
}

impl Voice {
    pub fn new(folder: Location, progress: Progress) -> Self {
        Self { progress, files: OutputLog::new(folder), is_failing: false }
    }

    pub fn say(&mut self, About { event, step, rank }: About, line: &str) {
        tracing::info!(event, step, rank, "{line}");
        self.files.append(rank.map_or(Source::Coordinator, Source::Rank), line);
    }

    pub fn warn(&mut self, About { event, step, rank }: About, line: &str) {
        tracing::warn!(event, step, rank, "{line}");
        let source = rank.map_or(Source::Coordinator, Source::Rank);
        self.files.append(source, &format!("warning: {line}"));
    }

    pub fn relay(&mut self, rank: u32, line: &str) {
        tracing::info!(rank, "[rank {rank}] {line}");
        self.files.append(Source::Rank(rank), line);
    }

    /// For what standard error is told in another way.
    pub fn keep(&mut self, line: &str) {
        self.files.append(Source::Coordinator, line);
    }

    pub fn step(&mut self, metrics: &StepMetrics) {
        self.progress.step(metrics).inspect(|line| self.keep(line));
    }

    /// Nothing depends on these files, so a failure is only a warning, once.
    pub fn flush(&mut self) {
        let failure = self.files.flush().err();
        let was_failing = std::mem::replace(&mut self.is_failing, failure.is_some());
        if let Some(error) = failure.filter(|_| !was_failing) {
            tracing::warn!("{error:#}. Its lines wait in memory");
        }
    }
}
