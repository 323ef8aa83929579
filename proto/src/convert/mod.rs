//! Between wire messages and the types of `coord-job`.

mod commands;
mod reports;

use std::time::Duration;

use anyhow::Context;
use coord_job::{
    Activity, Gpu, GpuStats, Inventory, Origin, PieceSet, RankAssignment, RecordId, SaveReason,
    StatePart, StateVersion, Supervision, WgpuTraits, Work,
};

use crate::wire;
pub use commands::RankInput;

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

/// Converts both ways between two structs with the same fields.
macro_rules! same_fields {
    ($name:ident: $($field:ident),*) => {
        impl From<$name> for wire::$name {
            fn from($name { $($field),* }: $name) -> Self {
                Self { $($field),* }
            }
        }

        impl From<wire::$name> for $name {
            fn from(wire::$name { $($field),* }: wire::$name) -> Self {
                Self { $($field),* }
            }
        }
    };
}

same_variants!(Origin: Memory, Seed, Weights, Checkpoint);
same_variants!(SaveReason: Interval, Requested, Stop, LastStep, Shortage, Orphaned);
same_variants!(Activity: Working, Waiting, Stuck);
same_variants!(Work: Training, Evaluating, Saving);
same_fields!(RankAssignment: generation, rank, world_size);
same_fields!(StateVersion: generation, step);
same_fields!(RecordId: shard, record);
same_fields!(WgpuTraits: has_f16, is_software);
same_fields!(
    GpuStats: utilization, memory_used_bytes, memory_total_bytes, temperature_celsius, power_watts,
    power_limit_watts, clock_mhz, throttled_by
);

impl From<Gpu> for wire::Gpu {
    fn from(Gpu { uuid, name, memory_bytes, architecture, wgpu }: Gpu) -> Self {
        Self { uuid, name, memory_bytes, architecture, wgpu: wgpu.map(Into::into) }
    }
}

impl From<wire::Gpu> for Gpu {
    fn from(wire::Gpu { uuid, name, memory_bytes, architecture, wgpu }: wire::Gpu) -> Self {
        Self { uuid, name, memory_bytes, architecture, wgpu: wgpu.map(Into::into) }
    }
}

impl From<PieceSet> for wire::PieceSet {
    fn from(pieces: PieceSet) -> Self {
        Self { count: pieces.count() as u32, words: pieces.words().to_vec() }
    }
}

impl From<wire::PieceSet> for PieceSet {
    fn from(wire::PieceSet { count, words }: wire::PieceSet) -> Self {
        Self::from_words(count as usize, words)
    }
}

impl From<StatePart> for wire::Part {
    fn from(StatePart { version, pieces }: StatePart) -> Self {
        Self { version: Some(version.into()), pieces: Some(pieces.into()) }
    }
}

impl TryFrom<wire::Part> for StatePart {
    type Error = anyhow::Error;

    fn try_from(part: wire::Part) -> anyhow::Result<Self> {
        let (version, pieces) = part.version.zip(part.pieces).context("a part names no pieces")?;
        Ok(Self { version: version.into(), pieces: pieces.into() })
    }
}

fn required_part(part: Option<wire::Part>) -> anyhow::Result<StatePart> {
    part.unwrap_or_default().try_into()
}

impl TryFrom<wire::Description> for Inventory {
    type Error = anyhow::Error;

    fn try_from(description: wire::Description) -> anyhow::Result<Self> {
        Ok(Self {
            worker_id: description.worker_id,
            machine: description.machine,
            processors: description.processors,
            memory_bytes: Some(description.memory_bytes).filter(|&bytes| bytes > 0),
            gpus: description.gpus.into_iter().map(Into::into).collect(),
            uses_nccl: description.uses_nccl,
            cpu_slots: description.cpu_slots,
            tasks: description.tasks,
            worker_address: description.worker_address.parse()?,
            coordinator_address: description.coordinator_address.parse()?,
        })
    }
}

impl From<Supervision> for wire::Supervision {
    fn from(supervision: Supervision) -> Self {
        Self {
            heartbeat_timeout_ms: supervision.heartbeat_timeout.as_millis() as u64,
            orphan_timeout_ms: supervision.orphan_timeout.as_millis() as u64,
            checksum_interval: supervision.checksum_interval,
        }
    }
}

impl From<wire::Supervision> for Supervision {
    /// Times are kept within what clocks and timers can take.
    fn from(supervision: wire::Supervision) -> Self {
        let time = |milliseconds: u64| Duration::from_millis(milliseconds.min(1 << 40));
        Self {
            heartbeat_timeout: time(supervision.heartbeat_timeout_ms.max(100)),
            orphan_timeout: time(supervision.orphan_timeout_ms),
            checksum_interval: supervision.checksum_interval,
        }
    }
}
