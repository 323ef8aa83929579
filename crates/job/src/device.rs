//! The devices that ranks run on.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// `GPU-…` or `MIG-…`, as CUDA_VISIBLE_DEVICES takes it.
    pub uuid: String,
    pub name: String,
    pub memory_bytes: u64,
    /// The compute capability: 80 for 8.0.
    pub architecture: u32,
}

/// What a worker says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inventory {
    /// Differs between any two running workers.
    pub worker_id: String,
    /// The machine's own name, which workers that share its processors have in common.
    pub machine: String,
    pub processors: u32,
    /// The host's, if its system tells.
    pub memory_bytes: Option<u64>,
    pub gpus: Vec<Gpu>,
    /// CPU ranks, offered instead of GPUs.
    pub cpu_slots: u32,
    /// The names in its task registry.
    pub tasks: Vec<String>,
    /// The two ends of the coordinator's connection, as the worker sees them.
    pub worker_address: IpAddr,
    pub coordinator_address: IpAddr,
}
