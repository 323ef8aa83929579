//! Tells from a job's losses whether it has diverged. It is a function of the metrics, so a resumed
//! job comes to the same result by reading them again.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fmt;

use coord_folder::retention::SoundSteps;
use coord_folder::status::Diverged;

/// The loss is judged by its median over this many steps, so a short spike counts for nothing.
const WINDOW: usize = 20;
/// A job's last steps cannot show that a spike is short, so they are judged by their mean.
const LAST_STEPS: usize = 5;
/// Shares of the margin: below the first a loss is normal, above the second it has diverged, and
/// above the third the last steps have.
const NORMAL: f64 = 0.5;
const FAR: f64 = 1.0;
const FAR_AT_THE_END: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divergence {
    /// The gradient has not been finite since this step.
    Skipped { since: u64 },
    /// `loss` is infinite if it is not a number.
    Loss { level: f64, loss: f64 },
}

impl fmt::Display for Divergence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Skipped { since } => {
                write!(formatter, "the gradient has not been finite since step {since}")
            }
            Self::Loss { level, loss } if loss < f32::MAX.into() => {
                write!(formatter, "the loss is {loss:.2}, far above its earlier {level:.2}")
            }
            Self::Loss { .. } => formatter.write_str("the loss is not finite"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Diverged(Divergence),
    Recovered { loss: f64 },
}

pub struct Detector {
    global_batch: u32,
    /// Steps and their losses. One that is not finite is infinite.
    recent: VecDeque<(u64, f64)>,
    first_loss: Option<f64>,
    /// The lowest median so far.
    level: f64,
    has_diverged: bool,
    skipped_since: Option<u64>,
    /// The loss of the newest weights, if no step has followed and their update raised it much.
    loss_after_update: Option<f64>,
    sound: SoundSteps,
}

impl Detector {
    pub fn new(global_batch: u32) -> Self {
        Self {
            global_batch,
            recent: VecDeque::new(),
            first_loss: None,
            level: f64::INFINITY,
            has_diverged: false,
            skipped_since: None,
            loss_after_update: None,
            sound: SoundSteps::default(),
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.global_batch);
    }

    /// The last that it has seen, or 0.
    pub fn step(&self) -> u64 {
        self.recent.back().map_or(0, |&(step, _)| step)
    }

    pub fn push(&mut self, step: u64, loss: Option<f64>, is_skipped: bool) -> Option<Change> {
        self.skipped_since = is_skipped.then(|| self.skipped_since.unwrap_or(step));
        self.first_loss = self.first_loss.or(loss);
        self.loss_after_update = None;
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back((step, loss.unwrap_or(f64::INFINITY)));
        let median = self.median();
        self.level = self.level.min(median);

        let normal = self.limit(NORMAL);
        let far = self.limit(FAR);
        if median <= normal {
            // A step's loss is that of the weights which the step before it left.
            let first_high = self.recent.iter().find(|&&(_, loss)| loss > normal);
            let first_unproven = first_high.map_or(step, |(high, _)| high.saturating_sub(1));
            self.sound.last = self.sound.last.max(first_unproven.saturating_sub(1));
            let has_recovered = std::mem::take(&mut self.has_diverged);
            return has_recovered.then_some(Change::Recovered { loss: median });
        }
        let steps_far_above = self.recent.iter().filter(|&&(_, loss)| loss > far).count();
        if steps_far_above <= WINDOW / 2 || std::mem::replace(&mut self.has_diverged, true) {
            return None;
        }
        self.sound.before_divergences.push(self.sound.last);
        Some(Change::Diverged(Divergence::Loss { level: self.level, loss: median }))
    }

    /// Takes the `loss_rise` of the step that was pushed last.
    pub fn note_rise(&mut self, rise: Option<f64>) {
        self.loss_after_update = self.recent.back().zip(rise).map(|((_, loss), rise)| loss + rise);
    }

    /// While the loss is far above its level, or with `is_at_end` whenever there is a verdict.
    pub fn diverged(&self, is_at_end: bool) -> Option<Diverged> {
        let loss = match self.verdict().filter(|_| is_at_end || self.has_diverged)? {
            Divergence::Loss { loss, .. } => loss,
            Divergence::Skipped { .. } => f64::INFINITY,
        };
        let [level, loss] = [self.level, loss].map(|it| it.is_finite().then_some(it));
        Some(Diverged { last_sound_step: self.sound.last, level, loss })
    }

    /// In place of the losses up to `step` that showed it.
    pub fn recall(&mut self, step: u64, Diverged { last_sound_step, level, loss }: Diverged) {
        self.level = self.level.min(level.unwrap_or(f64::INFINITY));
        self.recent = [(step, loss.unwrap_or(f64::INFINITY))].into();
        self.has_diverged = true;
        self.sound.last = last_sound_step;
        self.sound.before_divergences.push(last_sound_step);
    }

    /// What is wrong with the job, were it to end here.
    pub fn verdict(&self) -> Option<Divergence> {
        let &(step, last) = self.recent.back()?;
        // One skipped step with a finite loss shows weights that work, and leaves them as they are.
        if let Some(since) = self.skipped_since.filter(|&since| since < step || last.is_infinite())
        {
            return Some(Divergence::Skipped { since });
        }
        let losses = self.recent.iter().rev().take(LAST_STEPS).map(|(_, loss)| loss);
        let mean = losses.clone().sum::<f64>() / losses.count() as f64;
        let is_high = match self.has_diverged {
            true => mean > self.limit(NORMAL),
            false => mean.min(last) > self.limit(FAR_AT_THE_END),
        };
        let after_update = self.loss_after_update.filter(|&loss| loss > self.limit(FAR_AT_THE_END));
        let loss = is_high.then_some(mean).or(after_update)?;
        Some(Divergence::Loss { level: self.level, loss })
    }

    pub fn sound_steps(&self) -> &SoundSteps {
        &self.sound
    }

    /// The level and a share of the margin above it. Only a loss that is not finite is above them all.
    fn limit(&self, share: f64) -> f64 {
        // A job that starts from trained weights may lose some ground as its rate rises, so the
        // margin is wider until the job has lowered the loss by itself.
        let has_learnt = self.first_loss.is_some_and(|first| first - self.level >= 2.0);
        let rise = f64::max(if has_learnt { 1.0 } else { 2.0 }, self.level / 4.0);
        // Records differ by several nats, and a small batch may read hard ones for many steps.
        let noise = 1.0 + 4.0 / f64::from(self.global_batch).sqrt();
        (self.level + share * rise * noise).min(f64::MAX)
    }

    /// The lower of the two middle losses.
    fn median(&self) -> f64 {
        let mut losses: Vec<_> = self.recent.iter().map(|&(_, loss)| loss).collect();
        let middle = (losses.len() - 1) / 2;
        *losses.select_nth_unstable_by(middle, f64::total_cmp).1
    }
}
