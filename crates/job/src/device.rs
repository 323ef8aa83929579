//! The devices that ranks run on.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// If it is 0 for a worker or a rank, CUDA's ranks meet on the ring.
pub const NCCL_VARIABLE: &str = "COORD_NCCL";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceKind {
    Cpu,
    Cuda,
    Wgpu,
}

impl fmt::Display for DeviceKind {
    /// As `--device` takes it.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// `GPU-…` or `MIG-…`, as CUDA_VISIBLE_DEVICES takes it, or an adapter's id.
    pub uuid: String,
    pub name: String,
    pub memory_bytes: u64,
    /// The compute capability: 80 for 8.0. An adapter has 0.
    pub architecture: u32,
    /// `None` for a card that CUDA drives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wgpu: Option<WgpuTraits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WgpuTraits {
    pub has_f16: bool,
    pub is_software: bool,
}

impl Gpu {
    pub fn device(&self) -> DeviceKind {
        if self.wgpu.is_some() { DeviceKind::Wgpu } else { DeviceKind::Cuda }
    }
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
    /// Whether its ranks meet through NCCL, and not on the ring.
    pub uses_nccl: bool,
    /// CPU ranks, offered instead of GPUs.
    pub cpu_slots: u32,
    /// The names in its task registry.
    pub tasks: Vec<String>,
    /// The two ends of the coordinator's connection, as the worker sees them.
    pub worker_address: IpAddr,
    pub coordinator_address: IpAddr,
}

impl Inventory {
    /// A worker offers one kind only.
    pub fn device(&self) -> DeviceKind {
        self.gpus.first().map_or(DeviceKind::Cpu, Gpu::device)
    }
}
