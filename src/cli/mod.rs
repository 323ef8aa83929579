//! The command lines of the three programs.

pub mod exit;
pub mod flags;
pub mod gpu_check;
pub mod shard_tool;
