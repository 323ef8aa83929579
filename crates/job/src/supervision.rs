//! How closely ranks are watched, and the times that follow from it.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supervision {
    /// The silence after which a rank, a worker or a coordinator counts as lost.
    pub heartbeat_timeout: Duration,
    /// How long a worker keeps its ranks after it has lost the coordinator.
    pub orphan_timeout: Duration,
    /// Steps between comparisons of the ranks' weights.
    pub checksum_interval: u64,
}

impl Supervision {
    pub fn beat_interval(self) -> Duration {
        (self.heartbeat_timeout / 10).min(Duration::from_secs(1))
    }

    /// How long after its last renewal a rank may begin a step.
    pub fn lease(self) -> Duration {
        self.orphan_timeout + self.heartbeat_timeout
    }

    /// How long after it lost a host the coordinator knows that its ranks have stopped.
    /// The margin is for a renewal that was on its way, and a step that had begun.
    pub fn lease_with_margin(self) -> Duration {
        self.lease() + 2 * self.heartbeat_timeout
    }
}
