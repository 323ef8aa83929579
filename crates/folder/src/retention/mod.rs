//! Which checkpoints a job keeps, in its folder and in its bucket.

mod pruner;
mod rules;

use std::sync::{Arc, Mutex};

pub use pruner::{Cleanup, Pruner};
pub use rules::{Sizes, SoundSteps};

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
}

impl Retention {
    pub fn new(keep_max: Option<usize>, url: Option<String>) -> Self {
        Self { keep_max, url, known: Arc::default() }
    }

    pub fn note_sound(&self, sound: SoundSteps) {
        self.known.lock().unwrap().sound = Some(sound);
    }

    /// The steps of the whole checkpoints in the bucket.
    pub fn note_uploaded(&self, steps: Vec<u64>) {
        self.known.lock().unwrap().uploaded = steps;
    }

    /// Of `steps`, which are in rising order, those that `--keep_checkpoint_max` removes.
    pub fn beyond_max(&self, steps: &[u64]) -> Vec<u64> {
        let rule = self.keep_max.zip(self.sound());
        rule.map_or(vec![], |(keep_max, sound)| rules::beyond_max(steps, keep_max, &sound))
    }

    fn sound(&self) -> Option<SoundSteps> {
        self.known.lock().unwrap().sound.clone()
    }
}
