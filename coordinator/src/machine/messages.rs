//! What the machine is told, and what it asks for.

use std::collections::BTreeMap;
use std::fmt;

use coord_job::{
    Command, JobEvent, Origin, RecordId, Report, SaveReason, Sharding, StatePart, StateVersion,
    StepMetrics, Supervision, Work,
};

pub use coord_job::MemberId;

/// The part of the job that membership depends on.
#[derive(Clone)]
pub struct Rules {
    /// `None` for a job that only evaluates.
    pub last_step: Option<u64>,
    pub checkpoint_interval: u64,
    pub evaluates: bool,
    pub evaluation_interval: Option<u64>,
    pub min_ranks: usize,
    pub max_ranks: usize,
    pub supervision: Supervision,
    pub sharding: Option<Sharding>,
    /// Shared by the ranks of this launch alone.
    pub secret: [u8; 32],
}

/// What must survive the coordinator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Membership {
    pub generation: u64,
    /// States and steps of earlier generations belong to a stretch that was since trained again.
    pub oldest_valid: u64,
    /// But for this one: the sharded state that the job went back to, which keeps its name.
    pub rewound_to: Option<StateVersion>,
    /// In order of rank.
    pub ranks: Vec<MemberId>,
}

/// What a launch finds in the job's folder.
pub struct Past {
    pub membership: Membership,
    /// Whether that generation may still be training.
    pub may_be_live: bool,
    pub recorded_step: u64,
    pub evaluated_step: u64,
    /// The step that the job began with, if that is to be evaluated and has not been.
    pub unevaluated_start: Option<u64>,
    pub saved_step: Option<u64>,
    /// Where the state comes from if there is no checkpoint, or why it cannot.
    pub first_origin: Result<Origin, String>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most events are reports, and none is kept")]
pub enum Event {
    /// `running` are the slots that have a process already.
    HostUp {
        host: u32,
        name: String,
        slots: u32,
        running: Vec<u32>,
        checkpoints: Vec<StatePart>,
    },
    /// All that a host now keeps in its memory.
    Backups {
        host: u32,
        parts: Vec<StatePart>,
    },
    /// It may come again, with `ranks_ended` once that is known.
    HostDown {
        host: u32,
        reason: String,
        ranks_ended: bool,
    },
    /// Answered by [`Action::Dismiss`].
    HostLeaving {
        host: u32,
        reason: String,
    },
    Report {
        member: MemberId,
        report: Report,
    },
    Exited {
        member: MemberId,
        how: String,
        last_output: Vec<String>,
    },
    /// With the hosts that now have it, which include the one that had to.
    StateSent {
        generation: u64,
        result: Result<Vec<u32>, String>,
    },
    /// The checkpoint that was to be sent has been damaged since it was saved.
    CheckpointLost {
        newest_whole: Option<u64>,
    },
    Collected {
        version: StateVersion,
        result: Result<(), Unsaved>,
    },
    /// The job cannot go on, as when a shard is damaged.
    Fault(String),
    /// Checkpoints were removed from a full disk, so one that failed may succeed now.
    SpaceFreed,
    SaveRequested,
    StopRequested,
}

/// Why a checkpoint is not in the job's folder.
#[derive(Debug)]
pub struct Unsaved {
    pub error: String,
    /// The worker's copy may be whole: it is the job's folder that could not be written.
    pub is_folders_fault: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Must reach the disk before the actions that follow it are carried out.
    Note(Membership),
    Start(MemberId),
    /// Answered by [`Event::Exited`].
    Kill(MemberId),
    Send(MemberId, Command),
    /// Copy a checkpoint, or else the first weights, to a host. Answered by [`Event::StateSent`].
    SendState {
        host: u32,
        /// They are given it too, if they can read it where it lies.
        others: Vec<u32>,
        generation: u64,
        checkpoint: Option<u64>,
    },
    /// A generation trains on from this step. If it has `rewound`, later steps are to be forgotten.
    Begin {
        step: u64,
        rewound: bool,
    },
    Wait(WaitReason),
    RecordStep(StepMetrics, Vec<RecordId>),
    RecordWork(Work),
    RecordEvent(JobEvent),
    RecordEvaluation {
        step: u64,
        results: BTreeMap<String, f64>,
    },
    /// Answered by [`Event::Collected`].
    Collect {
        /// One that has it whole, or those whose parts make it whole.
        hosts: Vec<u32>,
        is_in_parts: bool,
        version: StateVersion,
        reason: SaveReason,
    },
    /// No worker need keep a checkpoint up to this step.
    AcknowledgeCheckpoint(u64),
    /// Let a host that is leaving go.
    Dismiss(u32),
    /// The last action.
    End(Outcome),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Finished,
    Stopped,
    Refused(String),
    Failed(String),
    /// The first of a run of steps whose gradients were not finite.
    Diverged {
        step: u64,
        records: Vec<RecordId>,
    },
    /// The weights after this step hold NaN or infinity, which no later step can undo.
    NotFinite {
        step: u64,
        tensor: String,
    },
}

/// Why a job is not training.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    TooFewRanks {
        have: usize,
        need: usize,
    },
    /// The ranks that it has cannot hold the sharded state.
    TooLittleMemory {
        have: usize,
    },
    /// No rank of the last generation is known to have stopped.
    Lease,
    /// The newest state may be on a host that is silent.
    SilentState,
    Unsaved(String),
}

impl fmt::Display for WaitReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooFewRanks { have, need } => write!(
                formatter,
                "the job has {have} of the {need} ranks that --min_ranks asks for. It goes on when a host comes back, or is added to the hosts file"
            ),
            Self::TooLittleMemory { have } => write!(
                formatter,
                "the model does not fit the {} that the job has. It goes on when a host comes back, or is added to the hosts file",
                coord_job::counted(*have, "rank")
            ),
            Self::Lease => formatter.write_str(
                "the hosts that were training cannot be reached, and may be training still. The job goes on when one answers, or when their --orphan_timeout has passed",
            ),
            Self::SilentState => formatter.write_str(
                "the newest weights may be on a host that cannot be reached. Unless it answers soon, the job goes back to older ones",
            ),
            Self::Unsaved(error) => write!(formatter, "the newest checkpoint cannot be saved, and is tried again: {error}"),
        }
    }
}
