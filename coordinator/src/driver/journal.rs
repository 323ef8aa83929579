//! Everything that the job tells its user: on the terminal, in its logs and in its status file.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use coord_checkpoint::JobIdentity;
use coord_job::{Coverage, EventKind, Job, JobEvent, StepMetrics, checkpoint_folder};
use serde::Serialize;

use super::voice::{About, Voice};
use crate::TensorBoard;
use crate::divergence::Diverged;
use crate::folder::status::{IdleHost, RankStatus, State, Status};
use crate::folder::{Durability, EVALUATIONS_FILE, EVENTS_FILE, JobFolder, Log, METRICS_FILE};
use crate::machine::{Outcome, WaitReason};
use crate::profile::Profile;
use crate::progress::Progress;

pub struct Journal<'a> {
    folder: &'a JobFolder,
    job: &'a Job,
    pub metrics: Log,
    pub evaluations: Log,
    events: Log,
    tensorboard: Option<TensorBoard>,
    profile: Profile,
    voice: Voice,
    status: Status,
    published: Status,
    earlier: Option<Status>,
    /// The newest evaluation, until it is in its file.
    unwritten_results: Option<String>,
    has_begun: bool,
    /// The steps that the user has been told are missing from the metrics.
    missing_steps: u64,
    /// A full disk is warned of once, until a write succeeds again.
    is_failing: bool,
}

#[derive(Serialize)]
struct Timed<T> {
    time: f64,
    #[serde(flatten)]
    line: T,
}

fn timed<T>(line: T) -> Timed<T> {
    Timed { time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(), line }
}

impl<'a> Journal<'a> {
    /// `step` is that of the newest checkpoint.
    pub fn open(
        folder: &'a JobFolder,
        job: &'a Job,
        step: u64,
        tensorboard: Option<TensorBoard>,
        log_interval: Option<u64>,
    ) -> Result<Self> {
        // A damaged status must not keep a job from resuming.
        let earlier = folder.earlier_status().ok().flatten();
        let generation = earlier.as_ref().map_or(0, |earlier| earlier.generation);
        let diverged = earlier.as_ref().and_then(|earlier| earlier.diverged);
        let log = |name| Log::open(folder.location(), name);
        Ok(Self {
            folder,
            job,
            metrics: log(METRICS_FILE)?,
            evaluations: log(EVALUATIONS_FILE)?,
            events: log(EVENTS_FILE)?,
            tensorboard,
            voice: Voice::new(folder.location(), Progress::new(job.steps, log_interval)),
            status: Status {
                step,
                last_step: job.steps,
                generation,
                diverged,
                ..Status::default()
            },
            profile: Profile::default(),
            published: Status::default(),
            earlier,
            unwritten_results: None,
            has_begun: false,
            missing_steps: 0,
            is_failing: false,
        })
    }

    pub fn say(&mut self, line: &str) {
        self.voice.say(About::default(), line);
    }

    pub fn warn(&mut self, line: &str) {
        self.voice.warn(About::default(), line);
    }

    /// A line that a rank has printed.
    pub fn relay(&mut self, rank: u32, line: &str) {
        self.voice.relay(rank, line);
    }

    pub fn generation(&self) -> u64 {
        self.status.generation
    }

    pub fn diverged(&self) -> Option<Diverged> {
        self.status.diverged
    }

    pub fn note_diverged(&mut self, diverged: Option<Diverged>) {
        self.status.diverged = diverged;
    }

    pub fn note_generation(&mut self, generation: u64, ranks: Vec<RankStatus>) {
        (self.status.generation, self.status.ranks) = (generation, ranks);
    }

    /// `paces` has, for each rank, its time for a record and whether it is a straggler.
    pub fn note_paces(&mut self, paces: impl Iterator<Item = Option<(Duration, bool)>>) {
        let (batch, ranks) = (u64::from(self.job.recipe.global_batch), self.status.ranks.len());
        // The ranks cut the batch as evenly as it goes.
        let first_record = |rank: u32| u64::from(rank) * batch / ranks as u64;
        for (rank, pace) in self.status.ranks.iter_mut().zip(paces) {
            let records = first_record(rank.rank + 1) - first_record(rank.rank);
            rank.step_seconds = pace.map(|(pace, _)| pace.as_secs_f64() * records as f64);
            rank.straggler = pace.is_some_and(|(_, is_straggler)| is_straggler);
        }
    }

    pub fn has_no_ranks(&self) -> bool {
        self.status.ranks.is_empty()
    }

    pub fn note_idle_hosts(&mut self, hosts: Vec<IdleHost>) {
        self.status.idle_hosts = hosts;
    }

    /// Only now does the folder become this job's, so a launch that was refused can be mended freely.
    pub fn begin(&mut self, identity: &JobIdentity, step: u64, rewound: bool) -> Result<()> {
        if self.job.train && !std::mem::replace(&mut self.has_begun, true) {
            self.folder.write_job(identity, &self.job.recipe)?;
        }
        if rewound {
            self.forget_after(step)?;
        }
        (self.status.state, self.status.step, self.status.waiting_for) =
            (State::Running, step, None);
        self.tell_of_missing_steps(step);
        self.voice.progress.begin();
        self.publish();
        Ok(())
    }

    fn tell_of_missing_steps(&mut self, step: u64) {
        let missing = if self.job.train { self.metrics.missing_up_to(step) } else { 0 };
        if missing > std::mem::replace(&mut self.missing_steps, missing) {
            let last = self.metrics.last_step();
            let which = match step.saturating_sub(last) == missing {
                true => format!("steps {} to {step}", last + 1),
                false => format!("{missing} of the steps up to {}", step.max(last)),
            };
            let reason = format!(
                "{} has lost {which}, and will have a gap there. The weights are not affected. To close it, stop the job and put those lines back from a copy",
                self.metrics.path().display()
            );
            self.record(EventKind::MetricsMissing, step, reason);
        }
    }

    fn forget_after(&mut self, step: u64) -> Result<()> {
        if self.job.train {
            self.metrics.forget_after(step)?;
            self.evaluations.forget_after(step)?;
        }
        Ok(())
    }

    pub fn wait(&mut self, reason: &WaitReason) {
        (self.status.state, self.status.waiting_for) = (State::Waiting, Some(reason.to_string()));
        self.status.ranks.clear();
        self.record(EventKind::Waiting, self.status.step, format!("waiting: {reason}"));
    }

    pub fn record_step(&mut self, metrics: &StepMetrics) {
        (self.status.step, self.status.loss) = (metrics.step, metrics.loss);
        self.profile.add(metrics);
        self.voice.step(metrics);
        self.tensorboard.iter_mut().for_each(|charts| charts.record_step(metrics));
        self.metrics.append(metrics.step, metrics);
    }

    pub fn record_skip(&mut self, step: u64, records: &[String]) {
        self.warn(&format!("step {step} is skipped, because its gradient is not finite"));
        let reason = format!("its gradient is not finite. Its records: {}", records.join("; "));
        self.record(EventKind::Skipped, step, reason);
    }

    fn record(&mut self, event: EventKind, step: u64, reason: String) {
        self.record_event(&JobEvent { event, step, rank: None, reason });
    }

    /// At the step that the job has reached.
    pub fn record_now(&mut self, event: EventKind, reason: String) {
        self.record(event, self.status.step, reason);
    }

    pub fn record_event(&mut self, event: &JobEvent) {
        use EventKind::*;
        let checkpoint = self.folder.path().join(checkpoint_folder(event.step));
        let (about, reason) = (About::event(event), &event.reason);
        let checkpoint = checkpoint.display();
        match event.event {
            Join | Leave | Recovered | FolderMoved => self.voice.say(about, reason),
            Loss | SetAside | Slow | Disconnected | Waiting | Rewound | FolderRestored
            | MetricsMissing => self.voice.warn(about, reason),
            Diverged | Thinned | LowDisk => self.voice.warn(about, reason),
            Checkpoint => self.voice.say(about, &format!("saved {checkpoint}")),
            CheckpointFailed => self.voice.warn(
                about,
                &format!("{checkpoint} was not saved: {reason}. Earlier checkpoints are whole"),
            ),
            Stopped => self
                .voice
                .say(about, &format!("stopped at step {}; the same command resumes", event.step)),
            Finished => self.voice.keep(&format!("finished at step {}", event.step)),
            Failed => self.voice.keep(&format!("failed: {reason}")),
            Skipped => {}
        }
        self.events.append(event.step, &timed(event));
    }

    pub fn record_evaluation(&mut self, step: u64, results: &BTreeMap<String, f64>) {
        #[derive(Serialize)]
        struct Line<'a> {
            step: u64,
            #[serde(flatten)]
            results: &'a BTreeMap<String, f64>,
            coverage: Option<Coverage>,
        }
        let coverage = self.job.evaluation.as_ref().map(|it| it.coverage(&self.job.recipe.data));
        coverage.inspect(|coverage| self.say(&format!("evaluated step {step} on {coverage}:")));
        let text: String =
            results.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        self.say(text.trim_end());
        self.unwritten_results = Some(text);
        self.tensorboard.iter_mut().for_each(|charts| charts.record_evaluation(step, results));
        self.evaluations.append(step, &timed(Line { step, results, coverage }));
    }

    /// Writes out the logs. A disk that is full does not stop the job: what it has no room for is
    /// kept. Returns whether all is written.
    pub fn flush(&mut self) -> bool {
        let written = self.write_logs();
        self.note(written)
    }

    pub fn publish(&mut self) {
        self.voice.flush();
        // A folder that was deleted is about to be made again.
        if !self.folder.scratch().is_dir() {
            return;
        }
        let written = self.write_logs().and_then(|()| match self.published == self.status {
            true => Ok(()),
            false => self.folder.write_status(&self.status, Durability::Cached),
        });
        if self.note(written) {
            self.is_failing = false;
            self.published.clone_from(&self.status);
        }
    }

    pub fn lacks_logs(&self) -> bool {
        [&self.metrics, &self.evaluations, &self.events].into_iter().any(Log::is_displaced)
    }

    /// Puts the logs and the status back into a folder that has lost them.
    pub fn restore(&mut self) -> Result<()> {
        self.published = Status::default();
        [&mut self.metrics, &mut self.evaluations, &mut self.events]
            .into_iter()
            .try_for_each(Log::restore)
    }

    fn write_logs(&mut self) -> Result<()> {
        [&mut self.metrics, &mut self.evaluations, &mut self.events]
            .into_iter()
            .try_for_each(Log::flush)?;
        if let Some(text) = &self.unwritten_results {
            self.folder.replace_file(
                crate::folder::RESULTS_FILE,
                text.as_bytes(),
                Durability::Synced,
            )?;
            self.unwritten_results = None;
        }
        Ok(())
    }

    pub fn note(&mut self, written: Result<()>) -> bool {
        if let Err(error) = &written
            && !std::mem::replace(&mut self.is_failing, true)
        {
            self.warn(&format!(
                "{error:#}. Training goes on, and the logs are written once there is room"
            ));
        }
        written.is_ok()
    }

    pub fn end(&mut self, outcome: &Outcome, saved_step: Option<u64>) -> Result<()> {
        self.voice.progress.end();
        if self.job.profile && self.has_begun {
            self.say(&self.profile.table());
        }
        let (state, event, reason) = match outcome {
            Outcome::Finished => (State::Finished, EventKind::Finished, "the job is done"),
            Outcome::Stopped => (State::Stopped, EventKind::Stopped, "a stop was requested"),
            Outcome::Refused(why) | Outcome::Failed(why) => {
                (State::Failed, EventKind::Failed, why.as_str())
            }
            Outcome::Diverged { .. } | Outcome::NotFinite { .. } => {
                (State::Failed, EventKind::Failed, "the job has diverged")
            }
        };
        if let Some(step) = saved_step.filter(|_| state != State::Failed) {
            self.status.step = step;
            if state == State::Finished {
                self.forget_after(step)?;
            }
        }
        if state != State::Failed {
            self.tell_of_missing_steps(self.status.step);
        }
        let error = (state == State::Failed).then(|| reason.into());
        (self.status.state, self.status.error, self.status.waiting_for) = (state, error, None);
        self.record(event, self.status.step, reason.into());
        self.voice.flush();
        self.write_logs()?;
        let trained = self.job.train && !matches!(outcome, Outcome::Refused(_));
        let status = match self.earlier.take().filter(|_| !trained) {
            Some(earlier) => Status { generation: self.status.generation, ..earlier },
            None => self.status.clone(),
        };
        self.folder.write_status(&status, Durability::Synced)
    }
}
