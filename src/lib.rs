//! The command lines of `coord`, `coord-worker` and `shard-tool`.

pub mod cli;

/// The whole of the `shard-tool` program.
pub fn shard_tool_main() -> std::process::ExitCode {
    cli::shard_tool::main()
}
