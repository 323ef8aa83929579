//! Failures, through the real programs. After each, the run must be that of an undisturbed job.
//! Those that need privileges are in `tests/rigs`, and those of GPUs in `tests/emulated`.

mod blocked_output;
mod coordinator;
mod direct;
mod disks;
mod divergence;
mod folders;
mod hosts;
mod identity;
mod messages;
mod parts;
mod privacy;
mod ranks;
mod state_folders;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod unwritable;
