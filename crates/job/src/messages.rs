//! What the coordinator and a rank say to each other.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{DeviceKind, Job, RecordId, StepMetrics};

/// What a rank process keeps for its whole life.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub job: Job,
    pub device: DeviceKind,
    /// Its place among the job's ranks on its host, which picks its GPU.
    pub local_rank: u32,
    pub threads: u32,
    /// An address of its host at which the other hosts reach it.
    pub address: IpAddr,
    /// Proves to a ring neighbour that a connection belongs to this job.
    pub secret: Vec<u8>,
}

/// A rank's place in one membership of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub generation: u64,
    pub rank: u32,
    pub world_size: u32,
}

/// Where a generation's source rank takes the training state from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It has the state already.
    Memory,
    Seed,
    /// The seed, then the model in [`INCOMING_FOLDER`].
    Weights,
    /// The checkpoint in [`INCOMING_FOLDER`].
    Checkpoint,
}

/// Where, within the job's folder on a worker, the coordinator puts the state to start from.
pub const INCOMING_FOLDER: &str = "incoming";

/// The name of a checkpoint's folder, on workers and in the output folder alike.
pub fn checkpoint_folder(step: u64) -> String {
    format!("checkpoint-{step}")
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Leave any older generation, and answer with [`Report::Ready`].
    Prepare(Seat),
    /// Connect to the others, take the state of rank `source`, and train.
    Form { generation: u64, contacts: Vec<Vec<u8>>, source: u32, origin: Origin },
    /// Save a checkpoint after the next step.
    Save,
    /// Save a checkpoint after the next step, and end.
    Stop,
    /// The coordinator is done with the checkpoint last reported.
    Release,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// `step` is that of the state it holds; `contact` is how its peers find it.
    Ready {
        generation: u64,
        step: Option<u64>,
        contact: Vec<u8>,
    },
    Joined {
        generation: u64,
        step: u64,
        backend: String,
    },
    Stepped {
        generation: u64,
        metrics: StepMetrics,
    },
    /// The files that await collection in [`checkpoint_folder`], or why they were not written.
    Saved {
        step: u64,
        reason: SaveReason,
        files: Result<Vec<String>, String>,
    },
    /// Training is over and saved, so from here a stop need not wait for anything.
    Evaluating,
    Evaluated(BTreeMap<String, f64>),
    /// `finished` is false after a [`Command::Stop`] that came before the last step.
    Ended {
        generation: u64,
        step: u64,
        finished: bool,
    },
    /// The task cannot use this record, whose file only the coordinator knows.
    BadRecord {
        record: RecordId,
        reason: String,
    },
    /// `refused` marks a mistake in the job or the host, found before any step.
    Failed {
        message: String,
        refused: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveReason {
    Interval,
    Requested,
    Stop,
    LastStep,
}

impl SaveReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Interval => "the checkpoint interval",
            Self::Requested => "a request",
            Self::Stop => "a stop",
            Self::LastStep => "the last step",
        }
    }
}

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
    Checkpoint,
    CheckpointFailed,
    Stopped,
    Finished,
    Failed,
}
