//! Sharded jobs, through the real programs. The tests of failures run again here, and the rig then
//! gives every launch `--zero_stage 3`.

#[path = "../faults/blocked_output.rs"]
mod blocked_output;
#[path = "../faults/coordinator.rs"]
mod coordinator;
#[path = "../faults/disks.rs"]
mod disks;
#[path = "../faults/divergence.rs"]
mod divergence;
#[path = "../faults/folders.rs"]
mod folders;
#[path = "../faults/hosts.rs"]
mod hosts;
mod pieces;
#[path = "../faults/ranks.rs"]
mod ranks;
mod runs;
#[path = "../faults/state_folders.rs"]
mod state_folders;
#[path = "../support/mod.rs"]
mod support;
