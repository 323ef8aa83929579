//! What to train.

use serde::{Deserialize, Serialize};

use crate::DataSpec;

/// A recipe, and the settings that may change when it resumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub recipe: Recipe,
    /// The step to train to, which is also where the learning rate reaches zero.
    pub steps: u64,
    /// False for a job that only evaluates.
    pub train: bool,
    pub checkpoint_interval: u64,
    /// The most records that a rank computes at once. `None` lets the device's size decide.
    pub micro_batch: Option<u32>,
    pub evaluation: Option<Evaluation>,
}

/// What makes a job the same job: everything that decides its batches and updates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub model: ModelSpec,
    pub data: DataSpec,
    pub seed: u64,
    pub global_batch: u32,
    pub optimizer: OptimizerSpec,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    /// The name of an entry in the task registry.
    pub task: String,
    /// The task's own configuration, with every default filled in.
    pub config: serde_json::Value,
}

/// Adam with decoupled weight decay, a linear warm-up and a linear decay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerSpec {
    pub learning_rate: f64,
    pub warmup_steps: u64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    pub clip_norm: f64,
}

impl OptimizerSpec {
    /// The constants of Google's BERT.
    pub fn google(learning_rate: f64, warmup_steps: u64) -> Self {
        Self {
            learning_rate,
            warmup_steps,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-6,
            weight_decay: 0.01,
            clip_norm: 1.0,
        }
    }
}

/// An evaluation after training, over the training shards in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evaluation {
    pub batch: u32,
    pub steps: u64,
}
