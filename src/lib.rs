//! The command lines of `coord`, `coord-worker` and `shard-tool`.

pub mod cli;
