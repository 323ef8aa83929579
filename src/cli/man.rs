//! The man pages of the three programs, from their command lines.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use coord_config::spelling::adapt;

use super::{completions, coord, shard_tool, worker};

pub const SUBCOMMAND: &str = "__man";

pub fn write_pages(folder: &Path) -> Result<()> {
    for program in [coord::Cli::command(), worker::Cli::command(), shard_tool::definition()] {
        clap_mangen::generate_to(adapt(completions::offer(program)), folder)
            .with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    Ok(())
}
