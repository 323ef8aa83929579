//! Between wire messages and the types of `coord-job`.

use anyhow::{Context, Error, Result, bail};
use coord_job::{
    Assignment, Command, DeviceKind, Gpu, Inventory, Origin, RecordId, Report, SaveReason, Seat,
};

use crate::PROTOCOL_VERSION;
use crate::wire::{self, Empty, from_rank, to_rank};

/// Anything that a rank can be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum RankInput {
    Assignment(Box<Assignment>),
    Command(Command),
    Block { key: wire::BlockKey, records: Vec<u8> },
}

/// Converts both ways between two enums whose variants have the same names.
macro_rules! same_variants {
    ($name:ident: $($variant:ident),*) => {
        impl From<$name> for wire::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }

        impl From<wire::$name> for $name {
            fn from(value: wire::$name) -> Self {
                match value { $(wire::$name::$variant => Self::$variant),* }
            }
        }
    };
}

same_variants!(Origin: Memory, Seed, Weights, Checkpoint);
same_variants!(SaveReason: Interval, Requested, Stop, LastStep);

impl From<RankInput> for wire::ToRank {
    fn from(input: RankInput) -> Self {
        use to_rank::Message;
        let message = match input {
            RankInput::Assignment(assignment) => Message::Assignment(wire::Assignment {
                job: serde_json::to_string(&assignment.job).expect("a job's keys are strings"),
                cuda: assignment.device == DeviceKind::Cuda,
                local_rank: assignment.local_rank,
                threads: assignment.threads,
                address: assignment.address.to_string(),
                secret: assignment.secret,
            }),
            RankInput::Command(Command::Prepare(Seat { generation, rank, world_size })) => {
                Message::Prepare(wire::Seat { generation, rank, world_size })
            }
            RankInput::Command(Command::Form { generation, contacts, source, origin }) => {
                let origin = wire::Origin::from(origin).into();
                Message::Form(wire::Form { generation, contacts, source, origin })
            }
            RankInput::Command(Command::Save) => Message::Save(Empty {}),
            RankInput::Command(Command::Stop) => Message::Stop(Empty {}),
            RankInput::Command(Command::Release) => Message::Release(Empty {}),
            RankInput::Block { key, records } => {
                Message::Block(wire::Block { key: Some(key), records })
            }
        };
        Self { message: Some(message) }
    }
}

impl TryFrom<wire::ToRank> for RankInput {
    type Error = Error;

    fn try_from(message: wire::ToRank) -> Result<Self> {
        use to_rank::Message;
        Ok(match message.message.context("a message to a rank is of an unknown kind")? {
            Message::Assignment(assignment) => Self::Assignment(Box::new(Assignment {
                job: serde_json::from_str(&assignment.job)?,
                device: if assignment.cuda { DeviceKind::Cuda } else { DeviceKind::Cpu },
                local_rank: assignment.local_rank,
                threads: assignment.threads,
                address: assignment.address.parse()?,
                secret: assignment.secret,
            })),
            Message::Prepare(wire::Seat { generation, rank, world_size }) => {
                Self::Command(Command::Prepare(Seat { generation, rank, world_size }))
            }
            Message::Form(wire::Form { generation, contacts, source, origin }) => {
                let origin = wire::Origin::try_from(origin)?.into();
                Self::Command(Command::Form { generation, contacts, source, origin })
            }
            Message::Save(_) => Self::Command(Command::Save),
            Message::Stop(_) => Self::Command(Command::Stop),
            Message::Release(_) => Self::Command(Command::Release),
            Message::Block(wire::Block { key, records }) => {
                Self::Block { key: key.context("a block has no key")?, records }
            }
        })
    }
}

impl From<Report> for wire::FromRank {
    fn from(report: Report) -> Self {
        use from_rank::Message;
        let message = match report {
            Report::Ready { generation, step, contact } => {
                Message::Ready(wire::Ready { generation, step, contact })
            }
            Report::Joined { generation, step, backend } => {
                Message::Joined(wire::Joined { generation, step, backend })
            }
            Report::Stepped { generation, metrics } => {
                let metrics = serde_json::to_string(&metrics).expect("metrics' keys are strings");
                Message::Stepped(wire::Stepped { generation, metrics })
            }
            Report::Saved { step, reason, files } => Message::Saved(wire::Saved {
                step,
                reason: wire::SaveReason::from(reason).into(),
                error: files.as_ref().err().cloned(),
                files: files.unwrap_or_default(),
            }),
            Report::Evaluating => Message::Evaluating(Empty {}),
            Report::Evaluated(results) => {
                Message::Evaluated(wire::Evaluated { results: results.into_iter().collect() })
            }
            Report::Ended { generation, step, finished } => {
                Message::Ended(wire::Ended { generation, step, finished })
            }
            Report::BadRecord { record: RecordId { shard, record }, reason } => {
                Message::BadRecord(wire::BadRecord { shard, record, reason })
            }
            Report::Failed { message, refused } => {
                Message::Failed(wire::Failed { message, refused })
            }
        };
        Self { message: Some(message) }
    }
}

impl TryFrom<wire::FromRank> for Report {
    type Error = Error;

    fn try_from(message: wire::FromRank) -> Result<Self> {
        use from_rank::Message;
        Ok(match message.message.context("a rank's report is of an unknown kind")? {
            Message::Ready(wire::Ready { generation, step, contact }) => {
                Self::Ready { generation, step, contact }
            }
            Message::Joined(wire::Joined { generation, step, backend }) => {
                Self::Joined { generation, step, backend }
            }
            Message::Stepped(wire::Stepped { generation, metrics }) => {
                Self::Stepped { generation, metrics: serde_json::from_str(&metrics)? }
            }
            Message::Saved(wire::Saved { step, reason, files, error }) => Self::Saved {
                step,
                reason: wire::SaveReason::try_from(reason)?.into(),
                files: error.map_or(Ok(files), Err),
            },
            Message::Evaluating(_) => Self::Evaluating,
            Message::Evaluated(evaluated) => {
                Self::Evaluated(evaluated.results.into_iter().collect())
            }
            Message::Ended(wire::Ended { generation, step, finished }) => {
                Self::Ended { generation, step, finished }
            }
            Message::Failed(wire::Failed { message, refused }) => Self::Failed { message, refused },
            Message::BadRecord(wire::BadRecord { shard, record, reason }) => {
                Self::BadRecord { record: RecordId { shard, record }, reason }
            }
            Message::BlockWanted(_) => bail!("a request for a block is not a report"),
        })
    }
}

impl From<Inventory> for wire::Description {
    fn from(inventory: Inventory) -> Self {
        let gpu = |Gpu { uuid, name, memory_bytes, architecture }| wire::Gpu {
            uuid,
            name,
            memory_bytes,
            architecture,
        };
        Self {
            protocol: PROTOCOL_VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            worker_id: inventory.worker_id,
            machine: inventory.machine,
            processors: inventory.processors,
            gpus: inventory.gpus.into_iter().map(gpu).collect(),
            cpu_slots: inventory.cpu_slots,
            tasks: inventory.tasks,
            worker_address: inventory.worker_address.to_string(),
            coordinator_address: inventory.coordinator_address.to_string(),
        }
    }
}

impl TryFrom<wire::Description> for Inventory {
    type Error = Error;

    fn try_from(description: wire::Description) -> Result<Self> {
        let gpu = |wire::Gpu { uuid, name, memory_bytes, architecture }| Gpu {
            uuid,
            name,
            memory_bytes,
            architecture,
        };
        Ok(Self {
            worker_id: description.worker_id,
            machine: description.machine,
            processors: description.processors,
            gpus: description.gpus.into_iter().map(gpu).collect(),
            cpu_slots: description.cpu_slots,
            tasks: description.tasks,
            worker_address: description.worker_address.parse()?,
            coordinator_address: description.coordinator_address.parse()?,
        })
    }
}
