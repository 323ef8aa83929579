//! The shard-tool commands.
