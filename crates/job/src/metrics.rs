//! What a step reports.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One line of `metrics.jsonl`. A number that is not finite is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepMetrics {
    /// Counts from 1.
    pub step: u64,
    /// Before this step's update, as are its parts.
    pub loss: Option<f64>,
    /// The parts of the loss under the task's names, such as `masked_lm_loss`.
    #[serde(flatten)]
    pub loss_parts: BTreeMap<String, Option<f64>>,
    pub learning_rate: f64,
    /// Before clipping.
    pub grad_norm: Option<f64>,
    /// Tokens in the global batch, padding left out.
    pub tokens: u64,
    /// The same by source, in a job that has `--source`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub source_tokens: BTreeMap<String, u64>,
    /// The arithmetic of this step's products, forward and back, on all ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_flops: Option<f64>,
    /// The same over the time that the step took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_flops_per_second: Option<f64>,
    /// Model FLOPs utilisation: that as a share of the cards' peak, if all their peaks are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mfu: Option<f64>,
    pub world_size: u32,
    /// Unix seconds at the step's end.
    pub time: f64,
    /// In the first step of a launch: the time since that began, which stands for the time since
    /// the step before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch_seconds: Option<f64>,
    /// Sixteen hex digits: a hash of the records that the ranks read, and of their slots.
    pub batch_digest: String,
    /// The gradient was not finite, whatever the loss scale, so nothing was updated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// By how much a job's last update raised the loss of the records that it came from, if by much.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_rise: Option<f64>,
    /// What `fp16` multiplied this step's gradients by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    /// How often `fp16` overflowed, so that the step was computed again at half the scale.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub overflows: u32,
    /// Seconds by kind of work, as a mean over the ranks, from the last step's all-reduce to this
    /// one's. Empty without `--profile`, and in the first step of a generation.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub profile: BTreeMap<String, f64>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}
