//! Which checkpoints a job keeps, in its folder and in its bucket.

mod pruner;
mod rules;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub use pruner::{Cleanup, Pruner};
pub use rules::{Sizes, SoundSteps};

use crate::status::Best;

/// Its clones share what is known, so the bucket keeps what the folder would.
#[derive(Clone, Default)]
pub struct Retention {
    /// `--keep_checkpoint_max`. `None` keeps all that there is space for.
    keep_max: Option<usize>,
    /// The `--output_dir`, if it is in a bucket.
    url: Option<String>,
    known: Arc<Mutex<Known>>,
}

#[derive(Default)]
struct Known {
    /// Until the job's metrics have been read, any checkpoint may be the last sound one.
    sound: Option<SoundSteps>,
    uploaded: Vec<u64>,
    is_linked: bool,
    /// On held-out data, by step.
    losses: BTreeMap<u64, f64>,
}

impl Retention {
    pub fn new(keep_max: Option<usize>, url: Option<String>) -> Self {
        Self { keep_max, url, known: Arc::default() }
    }

    pub fn note_sound(&self, sound: SoundSteps) {
        self.known.lock().unwrap().sound = Some(sound);
    }

    pub fn note_losses(&self, losses: impl IntoIterator<Item = (u64, f64)>) {
        self.known.lock().unwrap().losses.extend(losses);
    }

    /// The steps of the whole checkpoints in the bucket.
    pub fn note_uploaded(&self, steps: Vec<u64>) {
        self.known.lock().unwrap().uploaded = steps;
    }

    /// Whether a checkpoint shares its space with the worker's copy.
    pub fn note_linked(&self, is_linked: bool) {
        self.known.lock().unwrap().is_linked = is_linked;
    }

    /// Of `steps`, which are in rising order, those that `--keep_checkpoint_max` removes.
    pub fn beyond_max(&self, steps: &[u64]) -> Vec<u64> {
        let rule = self.keep_max.zip(self.spared(steps));
        rule.map_or(vec![], |(keep_max, spared)| rules::beyond_max(steps, keep_max, &spared))
    }

    /// Those of `steps` that no rule removes. `None` while that is not known.
    fn spared(&self, steps: &[u64]) -> Option<Vec<u64>> {
        let mut spared = rules::spared(steps, &self.sound()?);
        spared.extend(self.best_of(steps).map(|best| best.step));
        Some(spared)
    }

    fn best_of(&self, steps: &[u64]) -> Option<Best> {
        let losses = &self.known.lock().unwrap().losses;
        let scored =
            steps.iter().filter_map(|&step| Some(Best { step, loss: *losses.get(&step)? }));
        scored.filter(|it| it.loss.is_finite()).min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    fn sound(&self) -> Option<SoundSteps> {
        self.known.lock().unwrap().sound.clone()
    }
}
