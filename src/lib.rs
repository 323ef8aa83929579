//! The three programs, each as one call: `coord`, `coord-worker` and `shard-tool`.
//!
//! A worker starts ranks by running its own executable, so [`coord_main`] and [`worker_main`] must
//! each be the whole of a `main`.

mod cli;
mod launch;
mod runtime;
mod small_file;

use std::process::ExitCode;

pub use coord_model::Registry;

/// The whole of the `coord` program, for the tasks in `registry`.
pub fn coord_main(registry: &Registry) -> ExitCode {
    cli::coord::main(registry)
}

/// The whole of the `coord-worker` program, for the tasks in `registry`.
pub fn worker_main(registry: &Registry) -> ExitCode {
    cli::worker::main(registry)
}

/// The whole of the `shard-tool` program.
pub fn shard_tool_main() -> ExitCode {
    cli::shard_tool::main()
}
