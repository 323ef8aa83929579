//! The command lines of the three programs.

mod completions;
mod config_file;
pub mod coord;
pub mod doctor;
pub mod exit;
mod fill_mask;
pub mod flags;
pub mod gpu_check;
mod internal;
mod keys;
mod man;
mod plan;
pub mod run_flags;
pub mod shard_tool;
#[cfg_attr(windows, path = "no_systemd.rs")]
mod systemd;
mod torchrun_variables;
pub mod watching;
pub mod worker;
