//! The three programs, each as one call: `coord`, `coord-worker` and `shard-tool`.
//!
//! To train something of your own, implement [`Task`], [`Model`] or [`Loss`], add it to a
//! [`Registry`], and pass that to [`coord_main`]; `examples/own_model.rs` does all three.
//!
//! A worker starts ranks by running its own executable, so a `main` must do nothing but build its
//! registry before it calls [`coord_main`] or [`worker_main`].

mod cli;

use std::process::ExitCode;

pub use anyhow::Result;
pub use coord_model::Registry;
pub use coord_model::api::*;

/// The whole of the `coord` program, for the tasks in `registry`.
pub fn coord_main(registry: &Registry) -> ExitCode {
    cli::main(registry, cli::coord::run)
}

/// The whole of the `coord-worker` program, for the tasks in `registry`.
pub fn worker_main(registry: &Registry) -> ExitCode {
    cli::main(registry, cli::worker::run)
}

/// The whole of the `shard-tool` program.
pub fn shard_tool_main() -> ExitCode {
    cli::shard_tool::main()
}
