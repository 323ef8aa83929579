//! The devices that ranks run on.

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
}
