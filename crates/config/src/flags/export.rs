//! The flags of `coord launch` that say how the final model is stored.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::values::bytes;

#[derive(Args, Clone, Copy, Serialize)]
#[command(next_help_heading = "Export")]
pub struct ExportFlags {
    /// How final/ stores its weights; checkpoints always keep f32 [default: f32]
    #[arg(long, value_enum, value_name = "TYPE")]
    pub export_precision: Option<ExportPrecision>,
    /// The most weights in one file of final/; a larger model is written in shards [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pub max_shard_size: Option<u64>,
}

impl ExportFlags {
    pub const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;
}

#[derive(Clone, Copy, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ExportPrecision {
    #[value(alias = "fp32", alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
}
