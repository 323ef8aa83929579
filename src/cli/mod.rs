//! The command lines of the three programs.

pub mod config_file;
pub mod coord;
pub mod dialects;
pub mod exit;
mod fault_flags;
mod fill_mask;
pub mod flags;
pub mod gpu_check;
mod internal;
mod keys;
pub mod launch_flags;
pub mod optimizer_flags;
mod plan;
pub mod shard_tool;
mod systemd;
pub mod worker;
