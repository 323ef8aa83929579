//! Everything that the job tells its user: on the terminal, in its logs and in its status file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use coord_job::{EventKind, Job, JobEvent, StepMetrics, checkpoint_folder};

use crate::folder::status::{RankStatus, State, Status};
use crate::folder::{Durability, JobFolder, Logs};
use crate::machine::Outcome;
use crate::progress::Progress;

const EVALUATION_FILE: &str = "eval_results.txt";

pub struct Journal<'a> {
    folder: &'a JobFolder,
    job: &'a Job,
    logs: Logs,
    progress: Progress,
    status: Status,
    published: Status,
    earlier: Option<Status>,
}

impl<'a> Journal<'a> {
    /// `step` is the one that the job starts from.
    pub fn new(folder: &'a JobFolder, job: &'a Job, step: u64, ranks: Vec<RankStatus>) -> Self {
        // A damaged status must not keep a job from resuming.
        let earlier = folder.earlier_status().ok().flatten();
        let generation = earlier.as_ref().map_or(0, |earlier| earlier.generation);
        let status = Status { step, last_step: job.steps, generation, ranks, ..Status::default() };
        let (logs, progress) = (Logs::new(folder.path()), Progress::new(job.steps));
        Self { folder, job, logs, progress, status, published: Status::default(), earlier }
    }

    pub fn say(&self, line: &str) {
        self.progress.above(|| tracing::info!("{line}"));
    }

    fn warn(&self, line: &str) {
        self.progress.above(|| tracing::warn!("{line}"));
    }

    pub fn metrics_path(&self) -> PathBuf {
        self.logs.metrics_path()
    }

    pub fn note_pid(&mut self, member: usize, pid: u32) {
        self.status.ranks[member].pid = Some(pid);
    }

    pub fn generation(&self) -> u64 {
        self.status.generation
    }

    pub fn note_generation(&mut self, generation: u64) -> Result<()> {
        self.status.generation = generation;
        self.folder.write_status(&self.status, Durability::Synced)
    }

    pub fn publish_status(&mut self) -> Result<()> {
        if self.published != self.status {
            self.folder.write_status(&self.status, Durability::Cached)?;
            self.published.clone_from(&self.status);
        }
        Ok(())
    }

    /// Only now does the folder become this job's, so a launch that was refused can be mended freely.
    pub fn begin(&mut self, step: u64) -> Result<()> {
        if self.job.train {
            self.folder.write_recipe(&self.job.recipe)?;
            self.logs.resume_metrics_after(step)?;
        }
        (self.status.state, self.status.step) = (State::Running, step);
        self.progress.begin();
        self.publish_status()
    }

    pub fn record_step(&mut self, metrics: &StepMetrics) -> Result<()> {
        (self.status.step, self.status.loss) = (metrics.step, metrics.loss);
        if metrics.skipped {
            self.warn(&format!(
                "step {} is skipped, because its gradient is not finite",
                metrics.step
            ));
        }
        self.progress.step(metrics);
        self.logs.record_step(metrics)
    }

    pub fn record_event(&self, event: &JobEvent) -> Result<()> {
        let checkpoint = self.folder.path().join(checkpoint_folder(event.step));
        match event.event {
            EventKind::Join => self.say(&event.reason),
            EventKind::Checkpoint => self.say(&format!("saved {}", checkpoint.display())),
            EventKind::CheckpointFailed => {
                self.warn(&format!("{} was not saved: {}", checkpoint.display(), event.reason))
            }
            EventKind::Stopped => {
                self.say(&format!("stopped at step {}; the same command resumes", event.step))
            }
            EventKind::Loss | EventKind::Finished | EventKind::Failed => {}
        }
        self.logs.record_event(event)
    }

    pub fn record_evaluation(&self, results: &BTreeMap<String, f64>) -> Result<()> {
        let text: String =
            results.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        self.say(text.trim_end());
        self.folder.replace_file(EVALUATION_FILE, text.as_bytes(), Durability::Synced)
    }

    pub fn end(&mut self, outcome: &Outcome) -> Result<()> {
        self.progress.end();
        let (state, event, reason) = match outcome {
            Outcome::Finished => (State::Finished, EventKind::Finished, "the job is done"),
            Outcome::Stopped => (State::Stopped, EventKind::Stopped, "a stop was requested"),
            Outcome::Refused(why) | Outcome::Failed(why) => {
                (State::Failed, EventKind::Failed, why.as_str())
            }
        };
        (self.status.state, self.status.error) =
            (state, (state == State::Failed).then(|| reason.into()));
        let trained = self.job.train && !matches!(outcome, Outcome::Refused(_));
        let status = match self.earlier.take().filter(|_| !trained) {
            Some(earlier) => Status { generation: self.status.generation, ..earlier },
            None => self.status.clone(),
        };
        self.folder.write_status(&status, Durability::Synced)?;
        self.record_event(&JobEvent {
            event,
            step: self.status.step,
            rank: None,
            reason: reason.into(),
        })
    }
}
