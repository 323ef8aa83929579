//! What to train.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    DataSpec, Evaluation, LossScaling, Mixture, OptimizerSpec, Precision, ShardSummary, ZeroStage,
};

/// A recipe, and the settings that may change when it resumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub recipe: Recipe,
    /// The step to train to, which is also where the learning rate reaches zero.
    pub steps: u64,
    /// The step and the learning rate of the checkpoint to resume from, if it lacks that rate.
    pub resumed_rate: Option<(u64, f64)>,
    /// False for a job that only evaluates.
    pub train: bool,
    pub checkpoint_interval: u64,
    /// The most records that a rank computes at once. `None` lets the device's size decide.
    pub micro_batch: Option<u32>,
    pub evaluation: Option<Evaluation>,
    /// The same on every rank.
    pub precision: Precision,
    /// Only `fp16` uses it.
    pub loss_scaling: LossScaling,
    /// Trades arithmetic for memory.
    pub recompute_activations: bool,
    /// What of the state is sharded between the ranks.
    #[serde(default, skip_serializing_if = "ZeroStage::is_unsharded")]
    pub zero_stage: ZeroStage,
    /// Whether the steps fill in [`StepMetrics::profile`](crate::StepMetrics::profile).
    pub profile: bool,
    /// The form in which gradients travel between ranks: `f32` or `bf16`.
    pub allreduce_precision: Precision,
    /// Keys for the saved `config.json` that play no part in training, and so none in the recipe.
    pub config_overrides: serde_json::Map<String, serde_json::Value>,
}

impl Job {
    /// Trains in `f32`, with no evaluation and a checkpoint at the end alone.
    pub fn new(recipe: Recipe, steps: u64) -> Self {
        Self {
            recipe,
            steps,
            resumed_rate: None,
            train: true,
            checkpoint_interval: steps,
            micro_batch: None,
            evaluation: None,
            precision: Precision::F32,
            loss_scaling: LossScaling::default(),
            recompute_activations: false,
            zero_stage: ZeroStage::Unsharded,
            profile: false,
            allreduce_precision: Precision::F32,
            config_overrides: serde_json::Map::new(),
        }
    }

    /// Each rank needs a shard, and a record of every batch.
    pub fn max_ranks(&self) -> usize {
        let batch = if self.train { self.recipe.global_batch as usize } else { usize::MAX };
        self.recipe.data.shards.len().min(batch)
    }

    /// The training shards, then the held-out ones, as [`BlockId`](crate::BlockId) numbers them.
    pub fn shards(&self) -> Vec<ShardSummary> {
        let held_out = self.evaluation.iter().flat_map(|evaluation| &evaluation.held_out);
        let data = [&self.recipe.data].into_iter().chain(held_out);
        data.flat_map(|data| &data.shards).copied().collect()
    }
}

/// What makes a job the same job: everything that decides its batches and updates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub model: ModelSpec,
    pub data: DataSpec,
    pub seed: u64,
    pub global_batch: u32,
    pub optimizer: OptimizerSpec,
    /// `None` reads all the data as one source, from its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mixture: Option<Mixture>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork: Option<Fork>,
}

impl Recipe {
    pub fn mixture(&self) -> Cow<'_, Mixture> {
        let of_one = || Cow::Owned(Mixture::of_one(&self.data, self.global_batch));
        self.mixture.as_ref().map_or_else(of_one, Cow::Borrowed)
    }

    /// The completed steps that the job began with.
    pub fn first_step(&self) -> u64 {
        self.fork.as_ref().map_or(0, |fork| fork.step)
    }
}

/// Where a job left the one that it was forked from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    /// That job's id, if it had one.
    pub parent: Option<String>,
    pub step: u64,
    /// That the steps up to there had trained on.
    pub tokens: u64,
    /// The first and the last step of `--skip_batches`.
    pub skipped: Option<[u64; 2]>,
    /// The hashes of the text files, and the fingerprints of the shards, that earlier jobs read.
    pub trained_on: BTreeSet<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    /// The name of an entry in the task registry.
    pub task: String,
    /// The task's own configuration, with every default filled in.
    pub config: serde_json::Value,
}
