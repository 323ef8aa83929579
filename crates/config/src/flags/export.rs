//! The flags of `coord launch` that say how the final model is stored.

use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::values::bytes;

#[derive(Args, Clone, Copy, Serialize)]
#[command(next_help_heading = "Export")]
pub struct ExportFlags {
    /// How final/ stores its weights; checkpoints always keep f32
    #[arg(long, value_enum, value_name = "TYPE", default_value = "f32")]
    pub export_precision: ExportPrecision,
    /// The most weights in one file of final/; a larger model is written in shards
    #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = bytes)]
    pub max_shard_size: u64,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ExportPrecision {
    #[value(alias = "fp32", alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
}
