//! The flags that say how a job's state is sharded. `coord plan` takes them too.

use clap::{Args, ValueEnum};
use coord_job::ZeroStage;
use serde::Serialize;

#[derive(Args, Clone, Copy, Serialize)]
pub struct ShardingFlags {
    /// What is sharded between the ranks: 0 nothing, 1 the master weights and optimizer state, 3 the working weights and gradients too; auto shards only what does not fit
    #[arg(long, value_enum, value_name = "STAGE", default_value_t = Stage::Auto, hide_possible_values = true)]
    zero_stage: Stage,
    /// How many ranks hold each piece of sharded state: 1 or 2; auto takes two if they fit
    #[arg(long, value_enum, value_name = "N", default_value_t = Copies::Auto, hide_possible_values = true)]
    state_copies: Copies,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
enum Stage {
    #[serde(rename = "auto")]
    Auto,
    #[value(name = "0")]
    #[serde(rename = "0")]
    Zero,
    #[value(name = "1")]
    #[serde(rename = "1")]
    One,
    #[value(name = "3")]
    #[serde(rename = "3")]
    Three,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
enum Copies {
    #[serde(rename = "auto")]
    Auto,
    #[value(name = "1")]
    #[serde(rename = "1")]
    One,
    #[value(name = "2")]
    #[serde(rename = "2")]
    Two,
}

impl ShardingFlags {
    /// `None` for `auto`.
    pub fn stage(self) -> Option<ZeroStage> {
        match self.zero_stage {
            Stage::Auto => None,
            Stage::Zero => Some(ZeroStage::Unsharded),
            Stage::One => Some(ZeroStage::Optimizer),
            Stage::Three => Some(ZeroStage::Full),
        }
    }

    /// Likewise.
    pub fn copies(self) -> Option<usize> {
        match self.state_copies {
            Copies::Auto => None,
            Copies::One => Some(1),
            Copies::Two => Some(2),
        }
    }
}
