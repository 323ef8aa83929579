//! The flags of `coord eval`.

use std::path::PathBuf;

use clap::Args;

use super::evaluation::eval_steps;
use super::{Device, EvalSteps, Precision, TextFlags};

#[derive(Args)]
pub struct EvalFlags {
    /// A job's --output_dir, a checkpoint, or a Hugging Face folder or hub name
    pub model: PathBuf,
    /// Raw text or shards: files, globs, commas or a folder
    #[arg(long, num_args = 1.., required = true, value_name = "FILES")]
    pub eval_file: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Tokens in a record [default: those that the job trained on, or else as in a launch]
    #[arg(long, value_name = "N")]
    pub max_seq_length: Option<usize>,
    /// The most batches of 8 records, sampled evenly, or all
    #[arg(long, value_name = "N", default_value = "all", value_parser = eval_steps)]
    pub max_eval_steps: EvalSteps,
    /// A tokenizer's file, folder or hub name [default: the model's]
    #[arg(long, alias = "vocab_file", value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// auto takes this machine's GPUs if there are any
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// auto is the best that every GPU has, and f32 on a CPU or through wgpu
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    pub precision: Precision,
    #[command(flatten)]
    pub text: TextFlags,
}
