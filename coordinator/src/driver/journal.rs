//! Everything that the job tells its user: on the terminal, in its logs and in its status file.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use coord_checkpoint::JobIdentity;
use coord_folder::status::{Activity, State, Status};
use coord_folder::text_log::Source;
use coord_folder::{
    Console, EVALUATIONS_FILE, EVENTS_FILE, FirstWeights, JobFolder, JsonLog, Level, METRICS_FILE,
    RESULTS_FILE,
};
use coord_job::{EventKind, Job, JobEvent, StepMetrics, Work, checkpoint_folder};
use coord_os::files::Durability;
use coord_telemetry::unix_time;

use super::evaluations::Line;
use crate::TensorBoard;
use crate::machine::{Outcome, WaitReason};
use crate::profile::Profile;
use crate::progress::Progress;
use crate::timekeeper::{Plan, Timekeeper};

pub struct Journal<'a> {
    folder: &'a JobFolder,
    job: &'a Job,
    first_weights: FirstWeights,
    pub metrics: JsonLog,
    pub evaluations: JsonLog,
    events: JsonLog,
    tensorboard: Option<TensorBoard>,
    profile: Profile,
    console: Console,
    progress: Progress,
    timekeeper: Timekeeper,
    launched: Instant,
    /// Once a generation has begun: the last step in the metrics that this launch did not train.
    inherited_step: Option<u64>,
    pub status: Status,
    earlier: Option<Status>,
    /// The newest evaluation, until it is in its file.
    unwritten_results: Option<String>,
    has_begun: bool,
    /// The steps that the user has been told are missing from the metrics.
    missing_steps: u64,
    /// A full disk is warned of once, until a write succeeds again.
    is_failing: bool,
}

impl<'a> Journal<'a> {
    /// `step` is that of the newest checkpoint.
    pub fn open(
        folder: &'a JobFolder,
        console: Console,
        job: &'a Job,
        step: u64,
        tensorboard: Option<TensorBoard>,
        log_interval: Option<u64>,
        first_weights: FirstWeights,
    ) -> Result<Self> {
        // A damaged status must not keep a job from resuming.
        let earlier = folder.earlier_status().ok().flatten();
        let generation = earlier.as_ref().map_or(0, |earlier| earlier.generation);
        let diverged = earlier.as_ref().and_then(|earlier| earlier.diverged);
        let time_spent = earlier.as_ref().and_then(|earlier| earlier.time_spent);
        let log = |name| JsonLog::open(folder.location(), name);
        Ok(Self {
            folder,
            job,
            first_weights,
            metrics: log(METRICS_FILE)?,
            evaluations: log(EVALUATIONS_FILE)?,
            events: log(EVENTS_FILE)?,
            tensorboard,
            console,
            progress: Progress::new(job.steps, log_interval),
            timekeeper: Timekeeper::new(Plan::of(job), time_spent.unwrap_or_default()),
            launched: Instant::now(),
            inherited_step: None,
            status: Status {
                stepped_at: earlier.as_ref().and_then(|earlier| earlier.stepped_at),
                time_spent,
                step,
                last_step: job.steps,
                generation,
                diverged,
                ..Status::default()
            },
            profile: Profile::default(),
            earlier,
            unwritten_results: None,
            has_begun: false,
            missing_steps: 0,
            is_failing: false,
        })
    }

    /// Marks in the history that the job had launches before this one.
    pub fn record_launch(&mut self) {
        let Some(earlier) = self.earlier.as_ref().filter(|_| self.job.train) else { return };
        let step = earlier.step;
        earlier.death().inspect(|event| self.record_event(event));
        self.record(EventKind::Restarted, step, "the job was launched again".into());
    }

    fn now(&self) -> f64 {
        self.launched.elapsed().as_secs_f64()
    }

    pub fn record_work(&mut self, work: Work) {
        self.timekeeper.turn_to(work, self.now());
        self.refresh_times();
    }

    /// No generation is stepping.
    pub fn rest(&mut self, activity: Activity) {
        self.timekeeper.rest(activity, self.now());
        if self.status.activity != Some(activity) {
            self.refresh_times();
        }
    }

    pub fn refresh_times(&mut self) {
        let now = self.now();
        self.status.updated_at = Some(unix_time());
        let activity = self.timekeeper.activity(now);
        if self.status.activity.replace(activity) != Some(activity) && activity == Activity::Stalled
        {
            let reason =
                format!("step {} takes far longer than the ones before it", self.status.step + 1);
            self.record_now(EventKind::Stalled, reason);
        }
        self.status.speed = self.timekeeper.speed(now);
        self.status.seconds_left = self.timekeeper.seconds_left(now);
        if self.job.train {
            self.status.time_spent = Some(self.timekeeper.spent(now));
        }
    }

    /// Only now does the folder become this job's, so a launch that was refused can be mended freely.
    pub fn begin(&mut self, identity: &JobIdentity, step: u64, rewound: bool) -> Result<()> {
        if self.job.train && !std::mem::replace(&mut self.has_begun, true) {
            self.folder.write_job(identity, &self.job.recipe, &self.first_weights)?;
        }
        if rewound {
            self.timekeeper.lose(self.metrics.last_step(), step);
            self.forget_after(step)?;
        }
        let recorded = self.metrics.last_step();
        self.inherited_step = Some(self.inherited_step.unwrap_or(recorded).min(recorded));
        self.status.state = State::Running;
        self.status.step = step;
        self.status.waiting_for = None;
        self.tell_of_missing_steps(step);
        self.timekeeper.begin(step, self.now());
        self.refresh_times();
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
        self.status.state = State::Waiting;
        self.status.waiting_for = Some(reason.to_string());
        self.status.ranks.clear();
        self.record(EventKind::Waiting, self.status.step, format!("waiting: {reason}"));
    }

    pub fn record_step(&mut self, metrics: &mut StepMetrics) {
        let now = self.now();
        if Some(self.metrics.last_step()) == self.inherited_step {
            metrics.launch_seconds = Some(now);
        }
        self.timekeeper.note_step(metrics, now);
        self.refresh_times();
        self.status.stepped_at = Some(unix_time());
        self.status.step = metrics.step;
        self.status.loss = metrics.loss;
        self.profile.add(metrics);
        if let Some((speed, left)) = self.status.speed.zip(self.status.seconds_left)
            && let Some(line) = self.progress.step(metrics, speed, left)
        {
            self.console.record(Source::Coordinator, &line);
        }
        self.tensorboard.iter_mut().for_each(|charts| charts.record_step(metrics));
        self.metrics.append(metrics.step, metrics);
    }

    pub fn record_skip(&mut self, step: u64, records: &[String]) {
        self.console.warn(format!("step {step} is skipped, because its gradient is not finite"));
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
        let reason = &event.reason;
        let checkpoint = self.folder.path().join(checkpoint_folder(event.step));
        let checkpoint = checkpoint.display();
        let say = |text| self.console.announce(event, Level::Info, text);
        let warn = |text| self.console.announce(event, Level::Warning, text);
        // Standard error is told of the job's end in another way.
        let record = |text: String| self.console.record(Source::Coordinator, &text);
        match event.event {
            Join | Rejoined | Leave | Recovered | FolderMoved | Forked => say(reason.clone()),
            Loss | Quarantined | Slow | Disconnected | Waiting | Rewound | FolderRestored
            | MetricsMissing | Diverged | Thinned | LowDisk => warn(reason.clone()),
            Checkpoint => say(format!("saved {checkpoint}")),
            CheckpointFailed => {
                warn(format!("{checkpoint} was not saved: {reason}. Earlier checkpoints are whole"))
            }
            Stopped => say(format!("stopped at step {}; the same command resumes", event.step)),
            Finished => record(format!("finished at step {}", event.step)),
            Failed => record(format!("failed: {reason}")),
            Stalled | CoordinatorLost | Restarted | Evaluated => record(reason.clone()),
            Skipped => {}
        }
        self.events.append_timed(event.step, event);
    }

    pub fn record_evaluation(&mut self, step: u64, results: &BTreeMap<String, f64>) {
        let Some(evaluation) = &self.job.evaluation else { return };
        let line = Line::new(self.job, evaluation, step, results);
        line.summary().lines().for_each(|text| self.console.say(text));
        self.unwritten_results = Some(line.results());
        self.tensorboard.iter_mut().for_each(|charts| charts.record_evaluation(step, results));
        self.evaluations.append_timed(step, &line);
    }

    /// Writes out the logs. A disk that is full does not stop the job: what it has no space for is
    /// kept. Returns whether all is written.
    pub fn flush(&mut self) -> bool {
        let written = self.write_logs();
        self.note(written)
    }

    pub fn publish(&mut self) {
        self.console.flush();
        // A folder that was deleted is about to be made again.
        if !self.folder.scratch().is_dir() {
            return;
        }
        let written = self
            .write_logs()
            .and_then(|()| self.folder.write_status(&self.status, Durability::Cached));
        self.is_failing &= written.is_err();
        self.note(written);
    }

    pub fn lacks_logs(&self) -> bool {
        [&self.metrics, &self.evaluations, &self.events].into_iter().any(JsonLog::is_displaced)
    }

    fn logs(&mut self) -> impl Iterator<Item = &mut JsonLog> {
        [&mut self.metrics, &mut self.evaluations, &mut self.events].into_iter()
    }

    /// Puts the logs back into a folder that has lost them.
    pub fn restore(&mut self) -> Result<()> {
        self.logs().try_for_each(JsonLog::restore)
    }

    fn write_logs(&mut self) -> Result<()> {
        self.logs().try_for_each(JsonLog::flush)?;
        if let Some(text) = &self.unwritten_results {
            self.folder.replace_file(RESULTS_FILE, text.as_bytes(), Durability::Synced)?;
            self.unwritten_results = None;
        }
        Ok(())
    }

    pub fn note(&mut self, written: Result<()>) -> bool {
        if let Err(error) = &written
            && !std::mem::replace(&mut self.is_failing, true)
        {
            self.console.warn(format!(
                "{error:#}. Training goes on, and the logs are written once there is room"
            ));
        }
        written.is_ok()
    }

    pub fn end(&mut self, outcome: &Outcome, saved_step: Option<u64>) -> Result<()> {
        self.progress.end();
        if self.job.profile && self.has_begun {
            self.console.say(self.profile.table());
        }
        let (state, event, reason) = match outcome {
            Outcome::Finished if !self.job.train => (
                State::Finished,
                EventKind::Evaluated,
                "a launch evaluated the model, and trained nothing",
            ),
            Outcome::Stopped if !self.job.train => {
                self.console.say("stopped before the evaluation had ended");
                (
                    State::Stopped,
                    EventKind::Evaluated,
                    "a launch was stopped before it had evaluated the model",
                )
            }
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
        self.refresh_times();
        self.status = std::mem::take(&mut self.status).ended(state, error);
        self.record(event, self.status.step, reason.into());
        self.console.flush();
        self.write_logs()?;
        let trained = self.job.train && !matches!(outcome, Outcome::Refused(_));
        let status = match self.earlier.take().filter(|_| !trained) {
            Some(earlier) => Status { generation: self.status.generation, ..earlier },
            None => self.status.clone(),
        };
        self.folder.write_status(&status, Durability::Synced)
    }
}
