//! What the coordinator and a rank say to each other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::{DeviceKind, Job, Ownership, PieceSet, RecordId, StepMetrics, Supervision};

/// What a rank process keeps for its whole life.
#[derive(Clone, Debug, PartialEq)]
pub struct RankSpec {
    pub job: Job,
    pub supervision: Supervision,
    pub device: DeviceKind,
    /// Its place among the job's ranks on its host, which picks its GPU.
    pub local_rank: u32,
    pub threads: u32,
    /// An address of its host at which the other hosts reach it.
    pub address: IpAddr,
}

/// A rank's place in one membership of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankAssignment {
    pub generation: u64,
    pub rank: u32,
    pub world_size: u32,
}

/// Names a state of training. Equal versions mean equal bits, and the greater version is the newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateVersion {
    pub generation: u64,
    pub step: u64,
}

impl StateVersion {
    /// Where a rank leaves a checkpoint of this state, within the job's folder on its worker.
    pub fn folder(self) -> String {
        format!("saved-{}-{}", self.generation, self.step)
    }

    /// Likewise for sharded state, of which a host's ranks leave their pieces in one folder.
    pub fn part_folder(self) -> String {
        format!("part-{}-{}", self.generation, self.step)
    }

    pub fn of_folder(name: &str) -> Option<Self> {
        Self::in_name(name).filter(|version| version.folder() == name)
    }

    pub fn of_part_folder(name: &str) -> Option<Self> {
        Self::in_name(name).filter(|version| version.part_folder() == name)
    }

    fn in_name(name: &str) -> Option<Self> {
        let (generation, step) = name.split_once('-')?.1.split_once('-')?;
        Some(Self { generation: generation.parse().ok()?, step: step.parse().ok()? })
    }
}

/// Some pieces of one state, or all of one that is not sharded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatePart {
    pub version: StateVersion,
    pub pieces: PieceSet,
}

impl StatePart {
    pub fn whole(version: StateVersion) -> Self {
        Self { version, pieces: PieceSet::whole() }
    }
}

/// What a rank at rest has in its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub part: StatePart,
    /// The state that [`Command::FinishStep`] would make of it. A sharded rank applies an update
    /// only once all have their gradients, so if any has that state, all others can reach it.
    pub prepared: Option<StateVersion>,
}

/// Where a generation's source rank takes the training state from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It has the state already, or its host has a backup.
    Memory,
    Seed,
    /// The seed, then the model in [`incoming_folder`].
    Weights,
    /// The checkpoint in [`incoming_folder`].
    Checkpoint,
}

/// Where, within the job's folder on a worker, the coordinator puts the state to start from.
pub fn incoming_folder(generation: u64) -> String {
    format!("incoming-{generation}")
}

/// Where the rank with this process id puts a checkpoint together.
pub fn draft_folder(pid: u32) -> String {
    format!("draft-{pid}")
}

/// The name of a checkpoint's folder in the output folder.
pub fn checkpoint_folder(step: u64) -> String {
    format!("checkpoint-{step}")
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Answered by [`Report::Ready`].
    Prepare(RankAssignment),
    Form(Form),
    /// Save a checkpoint after the next step.
    Save,
    /// End this generation after the next step. Answered by [`Report::Idle`].
    Pause,
    /// End the present generation now, and join none up to this one.
    /// Answered by [`Report::Idle`].
    Halt {
        generation: u64,
    },
    /// To a rank that is idle, and has these pieces or their backups. Answered by [`Report::Saved`].
    SaveNow(StatePart, SaveReason),
    /// To a rank that is idle: apply the update that it has [prepared](Holding::prepared).
    /// Answered by [`Report::Idle`].
    FinishStep,
    /// This checkpoint no longer holds up the next.
    Release(StateVersion),
    /// The coordinator was just heard from, so the lease starts anew.
    Renew,
}

/// Connect to the others, take the state of rank `source`, and train.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub generation: u64,
    /// The contacts of rank 0 and of the next rank, which are all that a collective needs.
    pub first_contact: Vec<u8>,
    pub next_contact: Vec<u8>,
    /// Proves to a ring neighbour that a connection belongs to this job.
    pub secret: Vec<u8>,
    pub source: u32,
    pub origin: Origin,
    /// This rank's state has the source's step, but may not have its bits.
    pub forget: bool,
    /// Evaluate before the first step.
    pub evaluate: bool,
    pub resharding: Option<Resharding>,
}

/// How a generation's ranks come by their pieces.
#[derive(Clone, Debug, PartialEq)]
pub struct Resharding {
    /// The state keeps this name until the next step, so that pieces from before and after a
    /// transfer that breaks off are known to belong together.
    pub version: StateVersion,
    pub ownership: Ownership,
    /// For each piece, the rank that sends it. Without one, its holders have it or can read it.
    pub senders: Vec<Option<u32>>,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most reports are of steps, and none is kept")]
pub enum Report {
    /// It will apply no update in any generation up to this one. A new process says this first.
    Idle {
        generation: u64,
        holding: Option<Holding>,
        saving: bool,
    },
    /// `contact` is how its peers find it.
    Ready {
        generation: u64,
        contact: Vec<u8>,
    },
    Joined {
        version: StateVersion,
        backend: String,
    },
    /// A step that was skipped brings its records.
    Stepped {
        generation: u64,
        metrics: StepMetrics,
        records: Vec<RecordId>,
    },
    /// Rank 0 has turned to other work, with its state at `version`.
    Began {
        version: StateVersion,
        work: Work,
    },
    /// Hashes of the weights that all ranks hold, and of each piece that a second rank holds.
    Checksum {
        version: StateVersion,
        sum: u64,
        pieces: BTreeMap<u32, u64>,
    },
    Evaluated {
        version: StateVersion,
        results: BTreeMap<String, f64>,
    },
    /// It awaits collection in [`StateVersion::folder`] or [`StateVersion::part_folder`], or could
    /// not be written.
    Saved {
        part: StatePart,
        reason: SaveReason,
        error: Option<String>,
    },
    /// Weights that were to be saved hold NaN or infinity. A failed [`Report::Saved`] follows.
    NotFinite {
        version: StateVersion,
        tensor: String,
    },
    /// `pace` is how long it has lately computed for each record.
    Beat {
        activity: Activity,
        pace: Option<Duration>,
    },
    /// Its generation cannot go on, but the rank is sound. `suspect` is a rank that it called in vain.
    Broken {
        generation: u64,
        message: String,
        suspect: Option<u32>,
    },
    /// It was sent SIGTERM.
    Leaving,
    /// The task cannot use this record, whose file only the coordinator knows.
    BadRecord {
        record: RecordId,
        reason: String,
    },
    /// The process is of no further use. `refused` marks a mistake in the job or the host.
    Failed {
        message: String,
        refused: bool,
    },
}

/// What the ranks of a generation spend their time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Training,
    Evaluating,
    /// The part of a checkpoint or a backup that holds up training.
    Saving,
}

/// What a rank has been doing since its last heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It shows signs of getting on, however slowly.
    Working,
    /// For its peers, or for a command.
    Waiting,
    /// Neither.
    Stuck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveReason {
    Interval,
    Requested,
    Stop,
    LastStep,
    Shortage,
    Orphaned,
}

impl SaveReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Interval => "the checkpoint interval",
            Self::Requested => "a request",
            Self::Stop => "a stop",
            Self::LastStep => "the last step",
            Self::Shortage => "too few ranks to go on",
            Self::Orphaned => "saved on a host while no coordinator was there",
        }
    }
}
