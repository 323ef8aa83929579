//! The flags of `coord launch` that say how it meets failures.

use std::time::Duration;

use clap::{Args, value_parser};
use coord_job::Supervision;
use serde::{Serialize, Serializer};

use crate::values::{heartbeat_timeout, time};

#[derive(Args, Clone, Serialize)]
#[command(next_help_heading = "Failures")]
pub struct FaultFlags {
    /// The fewest ranks to train with; below it the job saves and waits
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub min_ranks: u32,
    /// The silence after which a rank or a host counts as lost
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = heartbeat_timeout)]
    #[serde(serialize_with = "seconds")]
    pub heartbeat_timeout: Duration,
    /// How long the ranks on --nodes go on without their coordinator
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = time)]
    #[serde(serialize_with = "seconds")]
    pub orphan_timeout: Duration,
    /// Steps between comparisons of the ranks' weights
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(1..))]
    pub checksum_steps: u64,
    /// How many of the newest checkpoints to keep; 0 keeps all that the disk has room for
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub keep_checkpoint_max: u64,
}

impl FaultFlags {
    pub fn supervision(&self) -> Supervision {
        Supervision {
            heartbeat_timeout: self.heartbeat_timeout,
            orphan_timeout: self.orphan_timeout,
            checksum_interval: self.checksum_steps,
        }
    }
}

fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{}s", time.as_secs_f64()))
}
