//! What happens to a job between its steps.

use serde::{Deserialize, Serialize};

/// A line of `events.jsonl`, less its time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvent {
    pub event: EventKind,
    pub step: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Join,
    Loss,
    /// A rank that was lost trains again.
    Rejoined,
    Leave,
    /// A rank or a host keeps failing, and is left out for a while.
    #[serde(rename = "set_aside")]
    Quarantined,
    Slow,
    /// A step has taken far longer than the ones before it.
    Stalled,
    /// The ranks are sound, but their generation could not go on.
    Disconnected,
    Waiting,
    /// No rank had the newest state, so steps are trained again.
    Rewound,
    Skipped,
    /// The loss stays far above its earlier level.
    Diverged,
    /// It has come back.
    Recovered,
    Checkpoint,
    CheckpointFailed,
    FolderMoved,
    /// The job's folder, or part of it, was deleted and has been made again.
    FolderRestored,
    /// `metrics.jsonl` has lost steps that will not be trained again.
    MetricsMissing,
    /// Old checkpoints were removed to make room.
    Thinned,
    /// The disk is short of room, and no checkpoint can be spared.
    LowDisk,
    /// The job began here, with another job's checkpoint and history.
    Forked,
    /// The last launch ended without a word.
    CoordinatorLost,
    /// A launch goes on with the job, or `coord run` starts its ranks again.
    Restarted,
    /// A launch that does not train has ended.
    Evaluated,
    Stopped,
    Finished,
    Failed,
}
