//! The flags of `coord plan`.

use clap::{Args, value_parser};

use super::{AllreducePrecision, ModelFlags, Optimizer, Precision, ShardingFlags};
use crate::values::{batch, probability, tokens};

const MAX_LENGTH: i64 = coord_corpus::MAX_SEQ_LENGTH as i64;
const MAX_MEMORY: f64 = (1_u64 << 44) as f64;

#[derive(Args)]
pub struct PlanFlags {
    /// One card's memory, such as 12GiB, 80GB or 24564MiB
    #[arg(long, value_name = "SIZE", value_parser = size, required_unless_present = "card")]
    pub memory: Option<u64>,
    /// A card, such as H100 or "RTX 4090", to estimate the speed on. It gives --memory its default
    #[arg(long, value_name = "NAME")]
    pub card: Option<String>,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Tokens in the vocabulary of an --arch [default: the published model's, or 30522]
    #[arg(long, value_name = "N", display_order = 3, conflicts_with = "model_config", value_parser = value_parser!(u32).range(1..))]
    pub vocab_size: Option<u32>,
    /// Tokens in a record [default: as in a launch on raw text]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LENGTH))]
    pub max_seq_length: Option<u32>,
    /// The share of tokens to mask [default: 0.15; 0.3 for ModernBERT]
    #[arg(long, value_name = "X", value_parser = probability)]
    pub masked_lm_prob: Option<f64>,
    /// The most masked tokens in a record [default: that share of the length]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LENGTH))]
    pub max_predictions_per_seq: Option<u32>,
    /// The optimizer whose state is counted [default: as in a launch]
    #[arg(long, value_name = "NAME", value_enum)]
    pub optimizer: Option<Optimizer>,
    /// auto is the best that the --card has, or else bf16; fp16 takes as much memory
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    pub precision: Precision,
    /// Plan for a launch with this flag
    #[arg(long)]
    pub recompute_activations: bool,
    /// Records in a step, over all GPUs, to show the accumulation for
    #[arg(long, value_name = "N", value_parser = batch())]
    pub train_batch_size: Option<u32>,
    /// GPUs in the job
    #[arg(long, alias = "ranks", value_name = "N", default_value_t = 1, value_parser = batch())]
    pub gpus: u32,
    /// Hosts that those GPUs are spread over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = batch())]
    pub hosts: u32,
    #[command(flatten)]
    pub sharding: ShardingFlags,
    /// Tokens to estimate the days for, such as 500M or 1.5B [default: 20 for each parameter]
    #[arg(long, value_name = "N", requires = "card", value_parser = tokens)]
    pub num_train_tokens: Option<u64>,
    /// The slowest link between the GPUs, in Gbit/s [default: the network is not counted]
    #[arg(long, value_name = "X", requires = "card", value_parser = gigabits)]
    pub network_gbit: Option<f64>,
    /// The form in which gradients travel over it
    #[arg(long, value_enum, requires = "network_gbit", default_value_t = AllreducePrecision::F32)]
    pub allreduce_precision: AllreducePrecision,
    /// List each launch of a step, with its grid, bytes, FLOPs and estimated time
    #[arg(long, requires = "card")]
    pub ledger: bool,
    /// Print the largest batches of bert_base and bert_large, at lengths 64 to 512
    #[arg(long, conflicts_with_all = ["arch", "model_config", "max_seq_length", "max_predictions_per_seq", "train_batch_size", "gpus", "hosts", "zero_stage", "state_copies", "num_train_tokens", "network_gbit", "ledger"])]
    pub table: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn gigabits(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (0.001..=1e6).contains(number));
    number.ok_or("expected a number from 0.001 to 1000000, such as 10 or 25".into())
}

/// A bare number is refused, since it could mean bytes, MiB as in `nvidia-smi`, or GB.
fn size(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[number.len()..].to_ascii_lowercase().as_str() {
        "b" => 1.0,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "m" | "mi" | "mib" => 1024_f64.powi(2),
        "g" | "gi" | "gib" => 1024_f64.powi(3),
        "t" | "ti" | "tib" => 1024_f64.powi(4),
        _ => return Err("expected a number and a unit, such as 12GiB, 80GB or 24564MiB".into()),
    };
    match number.trim().parse::<f64>().map(|number| number * unit) {
        Ok(bytes) if (1.0..=MAX_MEMORY).contains(&bytes) => Ok(bytes as u64),
        _ => Err("expected a size above 0 and up to 16TiB, such as 12GiB".into()),
    }
}
