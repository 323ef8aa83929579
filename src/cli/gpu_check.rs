//! The flags of `coord check-gpu`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use coord_compute::conformance::Depth;
use coord_job::{Precision, PrecisionRequest};
use coord_rank::DeviceCheck;

#[derive(Args)]
pub struct CheckFlags {
    /// all: each that the card has; auto: the one that it would train in
    #[arg(long, value_enum, default_value_t = Precisions::All)]
    precision: Precisions,
    /// quick: as before step 1; full: also edge cases; production: also the shapes of real jobs
    #[arg(long, value_enum, default_value_t = Extent::Full)]
    depth: Extent,
    /// cuda: each visible NVIDIA GPU; wgpu: each adapter; cpu: each instruction set of this machine's processor
    #[arg(long, value_enum, default_value_t = Device::Cuda)]
    device: Device,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cuda,
    Wgpu,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precisions {
    All,
    Auto,
    F32,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, ValueEnum)]
enum Extent {
    Quick,
    Full,
    Production,
}

pub fn run(flags: &CheckFlags) -> Result<()> {
    let check = DeviceCheck {
        precision: match flags.precision {
            Precisions::All => None,
            Precisions::Auto => Some(PrecisionRequest::Auto),
            Precisions::F32 => Some(PrecisionRequest::Exactly(Precision::F32)),
            Precisions::Bf16 => Some(PrecisionRequest::Exactly(Precision::Bf16)),
            Precisions::Fp16 => Some(PrecisionRequest::Exactly(Precision::Fp16)),
        },
        depths: match flags.depth {
            Extent::Quick => &[Depth::Quick],
            Extent::Full => &[Depth::Full],
            Extent::Production => &[Depth::Full, Depth::Production],
        },
    };
    match flags.device {
        Device::Cuda => check.on_gpus(),
        Device::Wgpu => check.on_adapters(),
        Device::Cpu => check.on_cpu(),
    }
}
