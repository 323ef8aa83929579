//! Our own flags of `coord launch`. A field declares its flag, its help and its key in `coord.toml`.
//!
//! An `Option` is `None` unless the user has given the flag. So it has no `default_value`: the
//! dialect decides, and the help names Google's default. Any other field has the same default in
//! every dialect.
//!
//! A group that derives `Serialize` passes whole into the settings, and from there into the job's
//! own `coord.toml`. A new flag in such a group needs nothing but its field.

mod eval;
mod evaluation;
mod export;
mod faults;
mod fork;
mod optimizer;
mod placement;
mod plan;
mod sharding;
mod sources;
mod text;
mod watching;

use std::path::PathBuf;

use clap::{Args, value_parser};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::values::{MAX_STEPS, batch, epochs, interval, object, tokens};
pub use eval::EvalFlags;
pub use evaluation::{EvalOrder, EvalSteps, EvaluationFlags};
pub use export::{ExportFlags, ExportPrecision};
pub use faults::FaultFlags;
pub use fork::{ForkFlags, job_of};
pub use optimizer::{
    CosineFlags, DecayFlags, LossScaleFlags, Optimizer, OptimizerFlags, Scheduler,
};
pub use placement::{
    AllreducePrecision, Device, PlacementFlags, Precision, ServiceName, WorkerFlags,
};
pub use plan::PlanFlags;
pub use sharding::ShardingFlags;
pub use sources::{SourceFlag, SourceFlags, SourceOption};
pub use text::{RecordFlags, TextFlags};
pub use watching::{PageFlags, PageListen, WatchingFlags};

#[derive(Args)]
pub struct LaunchFlags {
    /// Shards (files, globs, commas, a folder), or raw text to make them from
    #[arg(long, num_args = 1.., value_name = "FILES")]
    pub input_file: Vec<String>,
    #[command(flatten)]
    pub sources: SourceFlags,
    /// The job's folder: metrics, checkpoints and the final model
    #[arg(long, alias = "save_dir", value_name = "DIR")]
    pub output_dir: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Model")]
    pub model: ModelFlags,
    /// A tokenizer's file, folder or hub name [default: the shards', or one trained on the raw text]
    #[arg(long, visible_alias = "tokenizer", help_heading = "Model", value_name = "FILE")]
    pub vocab_file: Option<PathBuf>,
    /// Weights to start from: a Hugging Face folder or hub name, or a TensorFlow checkpoint
    #[arg(long, alias = "finetune_from_model", help_heading = "Model", value_name = "PATH")]
    pub init_checkpoint: Option<PathBuf>,

    /// Records in a step, over all ranks [default: 32]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = batch())]
    pub train_batch_size: Option<u32>,
    #[command(flatten)]
    pub step: StepFlags,
    /// The step to train to [default: 100000]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub num_train_steps: Option<u64>,
    /// In its place: passes over the text, such as 2 or 0.5
    #[arg(long, help_heading = "Training", value_name = "X", conflicts_with_all = ["num_train_steps", "num_train_tokens", "max_update", "max_epoch"], value_parser = epochs)]
    pub num_train_epochs: Option<f64>,
    /// In its place: tokens, such as 500M or 1.5B
    #[arg(long, help_heading = "Training", value_name = "N", conflicts_with_all = ["num_train_steps", "max_update", "max_epoch"], value_parser = tokens)]
    pub num_train_tokens: Option<u64>,
    /// Steps between checkpoints [default: 1000]
    #[arg(long, alias = "save_checkpoint_steps", help_heading = "Training", value_name = "N", value_parser = interval())]
    pub save_checkpoints_steps: Option<u64>,
    /// Decides the first weights, the data order and dropout [default: 12345]
    #[arg(long, help_heading = "Training", value_name = "N")]
    pub seed: Option<u64>,
    /// Train [default: yes, unless --do_eval is given without a length]
    #[arg(long, help_heading = "Training")]
    pub do_train: Option<bool>,

    #[command(flatten)]
    pub fork: ForkFlags,
    #[command(flatten)]
    pub watching: WatchingFlags,
    #[command(flatten)]
    pub optimizer: OptimizerFlags,
    #[command(flatten)]
    pub evaluation: EvaluationFlags,
    #[command(flatten)]
    pub export: ExportFlags,
    #[command(flatten)]
    pub records: RecordFlags,
    #[command(flatten)]
    pub text: TextFlags,
    #[command(flatten)]
    pub placement: PlacementFlags,
    #[command(flatten)]
    pub faults: FaultFlags,
}

/// Which model is meant. `coord plan` takes these too.
#[derive(Args, Clone, Serialize)]
pub struct ModelFlags {
    /// A preset or a registered model: llama_{tiny,mini,135m,1b,8b}, mistral_7b, qwen2_500m, qwen3_600m, modernbert_{tiny,base,large}, xlm_roberta_{base,large}, bert_tiny, bert_base, roberta_base, gpt2_small and others
    #[arg(long, short, value_name = "NAME", conflicts_with = "model_config")]
    pub arch: Option<String>,
    /// Hugging Face's config.json, or Google's bert_config.json
    #[arg(long, visible_alias = "bert_config_file", value_name = "FILE")]
    #[serde(rename = "bert_config_file")]
    pub model_config: Option<PathBuf>,
    /// Keys of the model's configuration to change, such as '{"num_hidden_layers": 2}'
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = object)]
    pub model_changes: Map<String, Value>,
    /// Let the documents that are packed into a record attend to one another
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub attend_across_documents: bool,
    /// A registered task [default: the model's]
    #[arg(long, value_name = "NAME")]
    pub task: Option<String>,
    /// A registered loss [default: the task's]
    #[arg(long, value_name = "NAME")]
    pub loss: Option<String>,
}

/// How a rank computes a step.
#[derive(Args, Clone, Serialize)]
#[command(next_help_heading = "Training")]
pub struct StepFlags {
    /// Records that a rank computes at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = batch())]
    pub micro_batch_size: Option<u32>,
    /// Keep few activations, and compute the rest again: less memory, more time
    #[arg(long)]
    pub recompute_activations: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub sharding: ShardingFlags,
}
