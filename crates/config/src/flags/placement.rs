//! The flags that say where a job runs.

use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, ValueEnum, value_parser};
use coord_job::{DEFAULT_PORT, DeviceKind};
use serde::{Deserialize, Serialize};

use crate::values::MAX_PROCESSORS;

#[derive(Args, Clone, Serialize)]
#[command(next_help_heading = "Where")]
pub struct PlacementFlags {
    /// A hosts file [default: the Slurm allocation, or else this machine]
    #[arg(long, value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub workers: WorkerFlags,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, value_name = "DIR")]
    pub keys: Option<PathBuf>,
    /// auto takes the GPUs if there are any: NVIDIA's through cuda, and others through wgpu
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// auto is the best that every GPU has, and f32 on a CPU or through wgpu [default: auto]
    #[arg(long)]
    #[serde(skip)]
    pub(crate) precision: Option<Precision>,
    /// The form in which gradients travel between ranks; bf16 halves the bytes
    #[arg(long, value_enum, default_value_t = AllreducePrecision::F32)]
    pub allreduce_precision: AllreducePrecision,
    /// Ranks on this machine, without --nodes [default: one for each GPU, or one CPU rank]
    #[arg(long, alias = "distributed_world_size", value_name = "N", conflicts_with = "nodes", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub ranks: Option<u32>,
    /// CPU threads for each rank [default: an equal share of its machine]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    pub threads: Option<u32>,
    /// Make the checks and show the ranks, devices and shards, but start nothing
    #[arg(long)]
    #[serde(skip)]
    pub dry_run: bool,
}

/// Where a job's workers come from. `coord run` and `coord doctor` take these too.
#[derive(Args, Clone, Serialize)]
pub struct WorkerFlags {
    /// Start a worker on each host of --nodes through ssh, for the length of the job
    #[arg(long, help_heading = "Where")]
    pub ssh: Option<bool>,
    /// Use the workers at the addresses of this DNS name, such as a headless service's
    #[arg(long, help_heading = "Where", value_name = "NAME[:PORT]", conflicts_with = "nodes")]
    pub discover: Option<ServiceName>,
    /// With --discover, wait for this many hosts before the start [default: 1]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub min_hosts: Option<u32>,
    /// Start a worker on each node of the Slurm allocation [default: inside one]
    #[arg(long, help_heading = "Where")]
    pub slurm: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
    Wgpu,
}

impl Device {
    /// `None` leaves the choice to what the hosts have.
    pub fn kind(self) -> Option<DeviceKind> {
        match self {
            Self::Auto => None,
            Self::Cpu => Some(DeviceKind::Cpu),
            Self::Cuda => Some(DeviceKind::Cuda),
            Self::Wgpu => Some(DeviceKind::Wgpu),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Auto,
    F32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AllreducePrecision {
    F32,
    Bf16,
}

impl From<AllreducePrecision> for coord_job::Precision {
    fn from(precision: AllreducePrecision) -> Self {
        match precision {
            AllreducePrecision::F32 => Self::F32,
            AllreducePrecision::Bf16 => Self::Bf16,
        }
    }
}

#[derive(Clone, Serialize)]
#[serde(into = "String")]
pub struct ServiceName {
    pub name: String,
    pub port: u16,
}

impl FromStr for ServiceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, port.parse().ok().filter(|&port| port > 0)),
            None => (text, Some(DEFAULT_PORT)),
        };
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let port = port.filter(|_| !name.is_empty() && name.bytes().all(allowed));
        port.map(|port| Self { name: name.into(), port })
            .ok_or("expected a DNS name and perhaps a port, such as coord-worker:7070")
    }
}

impl From<ServiceName> for String {
    fn from(ServiceName { name, port }: ServiceName) -> Self {
        format!("{name}:{port}")
    }
}
