//! Where a launch's time goes, how fast it trains, and how long it has left. The progress line, the
//! status, the page and Prometheus all show these figures. Times are seconds since the launch.

#[cfg(test)]
mod tests;

use coord_folder::status::{Activity, Speed, TimeSpent};
use coord_job::{Job, StepMetrics, Work};

/// The speed is a mean over about this much training, or over so many steps if that is more.
const MEMORY_SECONDS: f64 = 30.0;
const MEMORY_STEPS: f64 = 50.0;
/// The same for evaluations and checkpoints.
const MEMORY_PAUSES: u32 = 4;
/// A step has stalled after this many times the usual, and some seconds more. A generation's first
/// gets longer, since NCCL connects in it.
const STALL_FACTOR: f64 = 3.0;
const STALL_SECONDS: f64 = 3.0;
const FIRST_STALL_SECONDS: f64 = 60.0;
/// The forward pass is a third of a step's arithmetic.
const FORWARD_SHARE: f64 = 1.0 / 3.0;

/// The part of the job that decides how long it takes.
#[derive(Clone, Copy)]
pub struct Plan {
    /// That of a fork.
    pub first_step: u64,
    pub last_step: u64,
    pub checkpoint_interval: u64,
    /// The last step is evaluated too.
    pub evaluation_interval: Option<u64>,
    /// How many steps' worth of records an evaluation reads.
    pub evaluation_batches: f64,
}

impl Plan {
    pub fn of(job: &Job) -> Self {
        let evaluation = job.evaluation.as_ref();
        let records = evaluation.map_or(0, |it| it.coverage(&job.shards()).records);
        Self {
            first_step: job.recipe.first_step(),
            last_step: job.steps,
            checkpoint_interval: job.checkpoint_interval,
            evaluation_interval: evaluation.map(|it| it.interval.unwrap_or(job.steps)),
            evaluation_batches: records as f64 / f64::from(job.recipe.global_batch),
        }
    }
}

/// Sums over recent steps, in which the older ones count for less.
#[derive(Clone, Copy, Default)]
struct Recent {
    seconds: f64,
    steps: f64,
    tokens: f64,
    flops: f64,
}

impl Recent {
    fn add(&mut self, seconds: f64, metrics: &StepMetrics) {
        let kept = (-(seconds / MEMORY_SECONDS).min(1.0 / MEMORY_STEPS)).exp();
        self.seconds = self.seconds * kept + seconds;
        self.steps = self.steps * kept + 1.0;
        self.tokens = self.tokens * kept + metrics.tokens as f64;
        self.flops = self.flops * kept + metrics.model_flops.unwrap_or(0.0);
    }

    fn step_seconds(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.seconds / self.steps)
    }
}

/// Something that holds up training at every so many steps, and after the last.
#[derive(Default)]
struct Pause {
    interval: Option<u64>,
    mean_seconds: Option<f64>,
    count: u32,
    /// The present step has one that has not ended.
    is_owed: bool,
}

impl Pause {
    fn reach(&mut self, step: u64, last_step: u64) {
        self.is_owed = self.interval.is_some_and(|it| step.is_multiple_of(it) || step == last_step);
    }

    fn end(&mut self, seconds: f64) {
        self.count = (self.count + 1).min(MEMORY_PAUSES);
        let mean = self.mean_seconds.unwrap_or(0.0);
        self.mean_seconds = Some(mean + (seconds - mean) / f64::from(self.count));
        self.is_owed = false;
    }

    /// `guess` stands until one has been timed, and the present one has taken `so_far`.
    fn seconds_left(&self, step: u64, last_step: u64, guess: f64, so_far: f64) -> f64 {
        let interval = self.interval.filter(|_| step < last_step).map(|it| it.max(1));
        let later = interval.map_or(0, |it| last_step.div_ceil(it) - step / it);
        let each = self.mean_seconds.unwrap_or(guess.max(so_far));
        later as f64 * each + if self.is_owed { (each - so_far).max(0.0) } else { 0.0 }
    }
}

pub struct Timekeeper {
    plan: Plan,
    /// Up to `since`.
    spent: TimeSpent,
    activity: Activity,
    since: f64,
    /// Whether a generation is under way, whose rank 0 says what it does.
    is_stepping: bool,
    step: u64,
    /// In this generation.
    has_stepped: bool,
    recent: Recent,
    /// `recent` is of other ranks or of a first step, and stands only until there is better.
    is_provisional: bool,
    world_size: u32,
    peak_flops: Option<f64>,
    /// Backups and checkpoints on request have no schedule, so they count toward the next step.
    unscheduled_seconds: f64,
    evaluations: Pause,
    checkpoints: Pause,
    /// When the last step that orphans trained ended, by their clock.
    orphans_time: Option<f64>,
    /// How long the last of their steps took that followed no pause.
    orphans_step_seconds: f64,
}

impl Timekeeper {
    /// `spent` is that of earlier launches.
    pub fn new(plan: Plan, spent: TimeSpent) -> Self {
        Self {
            plan,
            spent,
            activity: Activity::Starting,
            since: 0.0,
            is_stepping: false,
            step: 0,
            has_stepped: false,
            recent: Recent::default(),
            is_provisional: true,
            world_size: 0,
            peak_flops: None,
            unscheduled_seconds: 0.0,
            evaluations: Pause { interval: plan.evaluation_interval, ..Pause::default() },
            checkpoints: Pause { interval: Some(plan.checkpoint_interval), ..Pause::default() },
            orphans_time: None,
            orphans_step_seconds: 0.0,
        }
    }

    /// A generation begins after `step`.
    pub fn begin(&mut self, step: u64, now: f64) {
        self.switch(Activity::Training, now);
        self.is_stepping = true;
        self.step = step;
        self.has_stepped = false;
        self.checkpoints.is_owed = false;
        self.evaluations.is_owed &= step == self.plan.last_step;
    }

    /// The steps after `kept`, up to `reached`, are to be trained again.
    pub fn lose(&mut self, reached: u64, kept: u64) {
        let own_steps = reached.saturating_sub(self.plan.first_step).max(1);
        let share = reached.saturating_sub(kept).min(own_steps) as f64 / own_steps as f64;
        let lost = self.spent.training * share;
        self.spent.training -= lost;
        self.spent.recovering += lost;
    }

    /// No generation is stepping.
    pub fn rest(&mut self, activity: Activity, now: f64) {
        self.is_stepping = false;
        if activity != self.activity {
            self.evaluations.is_owed &= self.activity != Activity::Evaluating;
            self.evaluations.is_owed |= activity == Activity::Evaluating;
            self.switch(activity, now);
        }
    }

    pub fn turn_to(&mut self, work: Work, now: f64) {
        if !self.is_stepping {
            return;
        }
        let seconds = now - self.since;
        match self.activity {
            Activity::Evaluating => self.evaluations.end(seconds),
            Activity::Saving if self.checkpoints.is_owed => self.checkpoints.end(seconds),
            Activity::Saving => self.unscheduled_seconds += seconds,
            _ => {}
        }
        self.evaluations.is_owed |= work == Work::Evaluating;
        let activity = match work {
            Work::Training => Activity::Training,
            Work::Evaluating => Activity::Evaluating,
            Work::Saving => Activity::Saving,
        };
        self.switch(activity, now);
    }

    /// Only a step that ends counts as training, so the time of one that does not goes to what follows.
    fn switch(&mut self, activity: Activity, now: f64) {
        if self.activity != Activity::Training {
            self.spent.add(self.activity, now - self.since);
            self.since = now;
        }
        self.activity = activity;
    }

    pub fn note_step(&mut self, metrics: &StepMetrics, now: f64) {
        if self.is_stepping {
            // Another host's step may overtake rank 0's word.
            self.turn_to(Work::Training, now);
            self.time_step(metrics, now);
        } else if self.activity == Activity::Starting {
            self.time_orphans_step(metrics.time);
        }
        self.step = metrics.step;
        self.evaluations.reach(metrics.step, self.plan.last_step);
        self.checkpoints.reach(metrics.step, self.plan.last_step);
    }

    /// Orphans say nothing of their pauses, but the plan tells when those were due.
    fn time_orphans_step(&mut self, time: f64) {
        let before = self.orphans_time.unwrap_or(time);
        let seconds = (time - before).max(0.0);
        self.orphans_time = Some(before + seconds);
        let pause = if self.evaluations.is_owed { Activity::Evaluating } else { Activity::Saving };
        if !self.evaluations.is_owed && !self.checkpoints.is_owed {
            self.orphans_step_seconds = seconds;
        }
        let training = seconds.min(self.orphans_step_seconds);
        self.spent.training += training;
        self.spent.add(pause, seconds - training);
    }

    fn time_step(&mut self, metrics: &StepMetrics, now: f64) {
        let whole = now - std::mem::replace(&mut self.since, now);
        // A stall must not spoil the speed, and yet a job that stays slower must find its new one.
        let seconds = whole.min(self.patience());
        let training = self.recent.step_seconds().filter(|_| seconds < whole).unwrap_or(whole);
        self.spent.training += training;
        self.spent.recovering += whole - training;
        let seconds = seconds + std::mem::take(&mut self.unscheduled_seconds);
        let is_first = !std::mem::replace(&mut self.has_stepped, true);
        self.is_provisional |=
            std::mem::replace(&mut self.world_size, metrics.world_size) != metrics.world_size;
        if self.is_provisional {
            self.recent = Recent::default();
            self.is_provisional = is_first;
        } else if is_first {
            return;
        }
        self.recent.add(seconds, metrics);
        self.peak_flops =
            metrics.model_flops_per_second.zip(metrics.mfu).map(|(rate, mfu)| rate / mfu);
    }

    /// How long the present step may take before it has stalled.
    fn patience(&self) -> f64 {
        let margin = if self.has_stepped { STALL_SECONDS } else { FIRST_STALL_SECONDS };
        self.recent.step_seconds().map_or(f64::INFINITY, |usual| STALL_FACTOR * usual + margin)
    }

    pub fn activity(&self, now: f64) -> Activity {
        match self.activity {
            Activity::Training if now - self.since > self.patience() => Activity::Stalled,
            activity => activity,
        }
    }

    pub fn spent(&self, now: f64) -> TimeSpent {
        let mut spent = self.spent;
        spent.add(self.activity(now), now - self.since);
        spent
    }

    /// `None` unless the job gets on.
    pub fn speed(&self, now: f64) -> Option<Speed> {
        if matches!(
            self.activity(now),
            Activity::Starting | Activity::Recovering | Activity::Stalled
        ) {
            return None;
        }
        let step_seconds = self.recent.step_seconds()?;
        let model_flops_per_second = self.recent.flops / self.recent.seconds;
        Some(Speed {
            tokens_per_second: self.recent.tokens / self.recent.seconds,
            step_seconds,
            model_flops_per_second,
            mfu: self.peak_flops.map(|peak| model_flops_per_second / peak),
        })
    }

    /// Until the last evaluation has ended.
    pub fn seconds_left(&self, now: f64) -> Option<f64> {
        let Plan { last_step, evaluation_batches, .. } = self.plan;
        let step_seconds = self.speed(now)?.step_seconds;
        let so_far = |activity| if self.activity == activity { now - self.since } else { 0.0 };
        let steps = last_step.saturating_sub(self.step) as f64 * step_seconds;
        let guess = evaluation_batches * step_seconds * FORWARD_SHARE;
        let saved_for = if self.checkpoints.is_owed { so_far(Activity::Saving) } else { 0.0 };
        Some(
            (steps - so_far(Activity::Training).min(step_seconds)).max(0.0)
                + self.evaluations.seconds_left(
                    self.step,
                    last_step,
                    guess,
                    so_far(Activity::Evaluating),
                )
                + self.checkpoints.seconds_left(self.step, last_step, 0.0, saved_for),
        )
    }
}
