//! Our own flags of `coord launch`, which the dialects translate into. Serialized, they are the
//! job's `coord.toml`, so each field has the name of its flag.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::fault_flags::FaultFlags;
use super::optimizer_flags::OptimizerFlags;

pub const MAX_BATCH: i64 = 1 << 24;
pub const MAX_STEPS: u64 = 1 << 36;
/// The most CPU ranks on a host, and threads in a rank.
pub const MAX_PROCESSORS: i64 = 1024;
const DEFAULT_STEPS: u64 = 100_000;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Auto,
    F32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AllreducePrecision {
    F32,
    Bf16,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalSteps {
    /// Every record once.
    All,
    #[serde(untagged)]
    Batches(u64),
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalOrder {
    Auto,
    Sample,
    Sequential,
}

#[derive(Args, Clone, Serialize)]
pub struct LaunchFlags {
    /// Shards (files, globs, commas, a folder), or raw text to make them from
    #[arg(long, num_args = 1.., value_name = "FILES")]
    pub input_file: Vec<String>,
    /// The job's folder: metrics, checkpoints and the final model
    #[arg(long, alias = "save_dir", value_name = "DIR")]
    pub output_dir: Option<PathBuf>,

    /// A preset, such as bert_tiny, bert_base, roberta_base or gpt2_small, or a registered model
    #[arg(
        long,
        short,
        help_heading = "Model",
        value_name = "NAME",
        conflicts_with = "bert_config_file"
    )]
    pub arch: Option<String>,
    /// Google's bert_config.json or Hugging Face's config.json
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    pub bert_config_file: Option<PathBuf>,
    /// Keys of the model's configuration to change, such as '{"num_hidden_layers": 2}'
    #[arg(long, help_heading = "Model", value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = object)]
    pub model_changes: Map<String, Value>,
    /// A registered task [default: the model's]
    #[arg(long, help_heading = "Model", value_name = "NAME")]
    pub task: Option<String>,
    /// A registered loss [default: the task's]
    #[arg(long, help_heading = "Model", value_name = "NAME")]
    pub loss: Option<String>,
    /// A tokenizer's file, folder or hub name [default: the shards', or one trained on the raw text]
    #[arg(long, visible_alias = "tokenizer", help_heading = "Model", value_name = "FILE")]
    pub vocab_file: Option<PathBuf>,
    /// Weights to start from: a Hugging Face folder or hub name, or a TensorFlow checkpoint
    #[arg(long, alias = "finetune_from_model", help_heading = "Model", value_name = "PATH")]
    pub init_checkpoint: Option<PathBuf>,

    /// Records in a step, over all ranks
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 32, value_parser = batch())]
    pub train_batch_size: u32,
    /// Records that a rank computes at once [default: as many as fit]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = batch())]
    pub micro_batch_size: Option<u32>,
    /// Keep few activations, and compute the rest again: less memory, more time
    #[arg(long, help_heading = "Training")]
    pub recompute_activations: bool,
    /// The step to train to [default: 100000]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub num_train_steps: Option<u64>,
    /// Steps between checkpoints
    #[arg(long, alias = "save_checkpoint_steps", help_heading = "Training", value_name = "N", default_value_t = 1000, value_parser = interval())]
    pub save_checkpoints_steps: u64,
    /// Decides the first weights, the data order and dropout
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 12345)]
    pub seed: u64,
    /// Train [default: yes, unless --do_eval is given without --num_train_steps]
    #[arg(long, help_heading = "Training")]
    pub do_train: Option<bool>,
    /// Steps between lines of progress [default: a bar, or a line every five seconds]
    #[arg(long, alias = "display_loss_steps", help_heading = "Watching", value_name = "N", value_parser = interval())]
    pub log_interval: Option<u64>,
    /// Where to write TensorBoard's event files
    #[arg(long, help_heading = "Watching", value_name = "DIR")]
    pub tensorboard_logdir: Option<PathBuf>,
    /// Time each kind of work in every step, and end with a table of where the time went
    #[arg(long, help_heading = "Training")]
    #[serde(skip)]
    pub profile: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub page: super::watching::PageFlags,

    #[command(flatten)]
    #[serde(flatten)]
    pub optimizer: OptimizerFlags,

    /// Evaluate at the end, into eval_results.txt [default: if there is a validation split, or either of the next two is given]
    #[arg(long, help_heading = "Evaluation")]
    pub do_eval: Option<bool>,
    /// Held-out shards or text [default: the input's validation split, or else the training shards]
    #[arg(long, help_heading = "Evaluation", num_args = 1.., value_name = "FILES")]
    pub eval_file: Vec<String>,
    /// Also evaluate during training, every so many steps
    #[arg(long, help_heading = "Evaluation", value_name = "N", value_parser = interval())]
    pub eval_every_steps: Option<u64>,
    /// Records in an evaluation batch
    #[arg(long, help_heading = "Evaluation", value_name = "N", default_value_t = 8, value_parser = batch())]
    pub eval_batch_size: u32,
    /// The most batches to evaluate, or all for every record once
    #[arg(long, alias = "max_valid_steps", help_heading = "Evaluation", value_name = "N", default_value = "100", value_parser = eval_steps)]
    pub max_eval_steps: EvalSteps,
    /// An even sample or the first records; auto samples, except of one file in Google's dialect
    #[arg(long, help_heading = "Evaluation", value_enum, default_value_t = EvalOrder::Auto)]
    pub eval_order: EvalOrder,

    /// Tokens in a record; shards must agree [default: 128, or a causal model's context up to 2048]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub max_seq_length: Option<usize>,
    /// Masked tokens in a record; shards must agree [default: 15% of the length]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub max_predictions_per_seq: Option<usize>,
    /// Lower-case the text and strip its accents; shards must agree [default: True for WordPiece]
    #[arg(long, help_heading = "Raw text")]
    pub do_lower_case: Option<bool>,
    /// Mask all the pieces of a word together, and all the characters of a Chinese one
    #[arg(long, help_heading = "Raw text")]
    pub do_whole_word_mask: bool,
    /// How many times the text is used, with different masks [default: 10]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub dupe_factor: Option<usize>,
    #[command(flatten)]
    #[serde(flatten)]
    pub text: super::shard_tool::TextFlags,

    /// A hosts file [default: the Slurm allocation, or else this machine]
    #[arg(long, help_heading = "Where", value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub workers: crate::workers::WorkerFlags,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, help_heading = "Where", value_name = "DIR")]
    pub keys: Option<PathBuf>,
    /// auto takes the GPUs if there are any
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// auto is the best that every GPU has, and f32 on a CPU
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Precision::Auto)]
    pub precision: Precision,
    /// The form in which gradients travel between ranks; bf16 halves the bytes, for CPU ranks
    #[arg(long, help_heading = "Where", value_enum, default_value_t = AllreducePrecision::F32)]
    pub allreduce_precision: AllreducePrecision,
    /// Ranks on this machine, without --nodes [default: one for each GPU, or one CPU rank]
    #[arg(long, alias = "distributed_world_size", help_heading = "Where", value_name = "N", conflicts_with = "nodes", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub ranks: Option<u32>,
    /// CPU threads for each rank [default: an equal share of its machine]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub threads: Option<u32>,
    /// Make the checks and show the ranks, devices and shards, but start nothing
    #[arg(long, help_heading = "Where")]
    #[serde(skip)]
    pub dry_run: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub faults: FaultFlags,

    #[arg(skip)]
    #[serde(skip)]
    pub relative: Relative,
    /// If not, the default one is mentioned once the job is accepted.
    #[arg(skip)]
    #[serde(skip)]
    pub names_dialect: bool,
    #[arg(skip)]
    #[serde(skip)]
    pub is_googles_dialect: bool,
}

/// What a dialect states in terms of the devices or the data, which launch learns later.
#[derive(Clone, Default)]
pub struct Relative {
    /// The training batch is that of one rank.
    pub batch_per_rank: bool,
    pub eval_batch_per_rank: bool,
    pub rate_per_rank: bool,
    /// The flag that asks for 16 bits. A CPU answers it with a notice, not a refusal.
    pub sixteen_bits: Option<&'static str>,
    pub train_epochs: Option<u64>,
    pub epochs_between_checkpoints: Option<u64>,
    pub epochs_between_evaluations: Option<u64>,
    /// The warm-up's share of the run.
    pub warmup_ratio: Option<f64>,
}

impl LaunchFlags {
    /// As in Google's script, `--do_eval` alone only evaluates; but a length asks for training.
    pub fn trains(&self) -> bool {
        let has_length = self.num_train_steps.is_some() || self.relative.train_epochs.is_some();
        self.do_train.unwrap_or(self.do_eval != Some(true) || has_length)
    }

    pub fn evaluates(&self) -> bool {
        self.do_eval.unwrap_or(!self.eval_file.is_empty() || self.eval_every_steps.is_some())
    }

    pub fn steps(&self) -> u64 {
        self.num_train_steps.unwrap_or(DEFAULT_STEPS)
    }
}

pub fn batch() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=MAX_BATCH)
}

pub fn interval() -> clap::builder::RangedU64ValueParser {
    value_parser!(u64).range(1..)
}

pub fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object ({error})"))
}

fn eval_steps(text: &str) -> Result<EvalSteps, String> {
    match text.parse() {
        Ok(batches @ 1..=MAX_STEPS) => Ok(EvalSteps::Batches(batches)),
        _ if text == "all" => Ok(EvalSteps::All),
        _ => Err(format!("expected all, or a number in 1..={MAX_STEPS}")),
    }
}
