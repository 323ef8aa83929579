//! Every deadline of the machine that is not the user's to set.

use std::time::Duration;

/// For a rank to open its device, which may include compiling kernels.
pub const START: Duration = Duration::from_secs(300);
/// After a host comes back to a job that is not training, for the other hosts.
pub const OTHER_HOSTS: Duration = Duration::from_millis(1500);
/// How long a rank that could join waits for others that are starting, so that they join together.
pub const FELLOW_JOINERS: Duration = Duration::from_secs(5);
/// A process that has trained for this long, or for [`PROVEN_STEPS`], starts with a clean record.
pub const PROVEN: Duration = Duration::from_secs(10);
pub const PROVEN_STEPS: u64 = 20;
/// For a rank that writes a checkpoint to its worker's disk to show progress.
pub const WRITE: Duration = Duration::from_secs(900);
/// Between looks at the deadlines above, and at the ranks' paces.
pub const CHECK: Duration = Duration::from_millis(100);
pub const PACE_CHECK: Duration = Duration::from_secs(1);

/// After a loss, for the rank that replaces it. One that takes longer joins later. For sharded
/// state, that means moving pieces twice.
pub fn replacement(is_sharded: bool) -> Duration {
    Duration::from_millis(if is_sharded { 15_000 } else { 500 })
}

/// Before a member that was quarantined is tried again.
pub fn quarantine(times_before: u32) -> Duration {
    Duration::from_secs(60 << times_before.min(6))
}

/// Before a checkpoint that failed is tried again.
pub fn save_again(failures_before: u32) -> Duration {
    Duration::from_secs(5 << failures_before.min(7))
}
