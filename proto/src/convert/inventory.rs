//! What a worker says of itself.

use anyhow::{Error, Result};
use coord_job::{Gpu, Inventory};

use crate::{PROTOCOL_VERSION, wire};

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
