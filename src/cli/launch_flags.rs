//! The flags of `coord launch`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};

const MAX_BATCH: i64 = 1 << 24;
const MAX_STEPS: u64 = 1 << 36;
/// The most CPU ranks on a host, and threads in a rank.
pub const MAX_PROCESSORS: i64 = 1024;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Precision {
    Auto,
    F32,
    Bf16,
    Fp16,
}

#[derive(Args, Clone)]
#[command(
    after_help = "Flags take dashes or underscores. They may also stand as keys in ./coord.toml."
)]
pub struct LaunchFlags {
    /// Shards (files, globs, commas, a folder), or raw text to make them from
    #[arg(long, num_args = 1.., value_name = "FILES")]
    pub input_file: Vec<String>,
    /// The job's folder: metrics, checkpoints and the final model
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,

    /// bert_tiny, bert_mini, bert_small, bert_medium, bert_base or bert_large
    #[arg(long, help_heading = "Model", conflicts_with = "bert_config_file")]
    pub arch: Option<String>,
    /// Google's bert_config.json or Hugging Face's config.json
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    pub bert_config_file: Option<PathBuf>,
    /// A WordPiece vocab.txt [default: that of the shards, or one trained on the raw text]
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    pub vocab_file: Option<PathBuf>,
    /// A Hugging Face folder with the weights to start from
    #[arg(long, help_heading = "Model", value_name = "DIR")]
    pub init_checkpoint: Option<PathBuf>,

    /// Records in a step, over all ranks
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=MAX_BATCH))]
    pub train_batch_size: u32,
    /// Records that a rank computes at once [default: as many as fit]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_BATCH))]
    pub micro_batch_size: Option<u32>,
    /// The step to train to [default: 100000]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub num_train_steps: Option<u64>,
    /// Steps over which the learning rate rises from zero
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 10_000)]
    pub num_warmup_steps: u64,
    /// The rate, before warm-up and linear decay
    #[arg(long, help_heading = "Training", value_name = "RATE", default_value_t = 5e-5, value_parser = rate)]
    pub learning_rate: f64,
    /// Steps between checkpoints
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    pub save_checkpoints_steps: u64,
    /// Decides the first weights, the data order and dropout
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 12345)]
    pub seed: u64,
    /// Train [default: yes, unless --do_eval is given without --num_train_steps]
    #[arg(long, help_heading = "Training")]
    pub do_train: Option<bool>,
    /// Evaluate on the input at the end, into eval_results.txt
    #[arg(long, help_heading = "Training")]
    pub do_eval: bool,
    /// Records in an evaluation batch
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=MAX_BATCH))]
    pub eval_batch_size: u32,
    /// Batches to evaluate
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 100, value_parser = value_parser!(u64).range(1..=MAX_STEPS))]
    pub max_eval_steps: u64,

    /// Tokens in a record; shards must agree [default: 128]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub max_seq_length: Option<usize>,
    /// Masked tokens in a record; shards must agree [default: 15% of the length]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub max_predictions_per_seq: Option<usize>,
    /// Lower-case the text and strip its accents; shards must agree [default: True]
    #[arg(long, help_heading = "Raw text")]
    pub do_lower_case: Option<bool>,
    /// How many times the text is used, with different masks [default: 10]
    #[arg(long, help_heading = "Raw text", value_name = "N")]
    pub dupe_factor: Option<usize>,

    /// A hosts file [default: train on this machine]
    #[arg(long, help_heading = "Where", value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, help_heading = "Where", value_name = "DIR")]
    pub keys: Option<PathBuf>,
    /// auto takes the GPUs if there are any
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// Only f32 is available, which auto means
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Precision::Auto)]
    pub precision: Precision,
    /// Ranks on this machine, without --nodes [default: one for each GPU, or one CPU rank]
    #[arg(long, help_heading = "Where", value_name = "N", conflicts_with = "nodes", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub ranks: Option<u32>,
    /// CPU threads for each rank [default: an equal share of its machine]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub threads: Option<u32>,
    /// The fewest ranks to train with
    #[arg(long, help_heading = "Where", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub min_ranks: u32,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0);
    rate.ok_or("expected a number from 0, such as 1e-4")
}
