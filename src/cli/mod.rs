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
pub mod worker;

use std::process::ExitCode;

use anyhow::Result;
use coord_model::Registry;

/// Runs `program`, unless the command line is one of the hidden subcommands.
pub fn main(registry: &Registry, program: fn(&Registry) -> Result<()>) -> ExitCode {
    exit::run(|| internal::run_if_asked(registry).unwrap_or_else(|| program(registry)))
}
