//! The command lines of the three programs.

mod completions;
mod config_file;
pub mod coord;
mod deploy;
mod doctor;
pub mod exit;
pub mod flags;
pub mod gpu_check;
mod internal;
mod keys;
mod man;
mod run_flags;
pub mod shard_tool;
mod torchrun;
mod watching;
pub mod worker;
