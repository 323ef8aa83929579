//! `coord check-gpu`: holds every operation on each visible GPU to the reference.

use std::env;
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use coord_compute::conformance::{self, Depth, Outcome};
use coord_compute::cuda::CudaBackend;
use coord_job::{DeviceKind, Gpu, OrRefuse, Precision, PrecisionRequest, refuse};

/// Set in the process that checks one GPU, to its UUID.
const CHILD_VARIABLE: &str = "COORD_CHECKED_GPU";

#[derive(Args)]
pub struct CheckFlags {
    /// all: each that the card has; auto: the one that it would train in
    #[arg(long, value_enum, default_value_t = Precisions::All)]
    precision: Precisions,
    /// quick: as before step 1; full: also edge cases; production: also the shapes of real jobs
    #[arg(long, value_enum, default_value_t = Extent::Full)]
    depth: Extent,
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

impl Precisions {
    fn on(self, gpu: &Gpu) -> Result<Vec<Precision>> {
        let request = match self {
            Self::All => {
                let mut all = vec![Precision::F32, Precision::Bf16, Precision::Fp16];
                all.retain(|precision| precision.first_architecture() <= gpu.architecture);
                return Ok(all);
            }
            Self::Auto => PrecisionRequest::Auto,
            Self::F32 => PrecisionRequest::Exactly(Precision::F32),
            Self::Bf16 => PrecisionRequest::Exactly(Precision::Bf16),
            Self::Fp16 => PrecisionRequest::Exactly(Precision::Fp16),
        };
        Ok(vec![request.resolve(None, DeviceKind::Cuda, std::slice::from_ref(gpu))?])
    }
}

impl Extent {
    fn depths(self) -> &'static [Depth] {
        match self {
            Self::Quick => &[Depth::Quick],
            Self::Full => &[Depth::Full],
            Self::Production => &[Depth::Full, Depth::Production],
        }
    }
}

/// Runs this program again for each GPU, since the libraries' path is read only at the start.
pub fn run(flags: &CheckFlags) -> Result<()> {
    let gpus = coord_cuda::visible_gpus().or_refuse()?;
    let Some(first) = gpus.first() else {
        refuse!("no GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    };
    if env::var_os(CHILD_VARIABLE).is_some() {
        return check_only_gpu(first, flags);
    }
    gpus.iter().try_for_each(|gpu| flags.precision.on(gpu).map(drop))?;
    let state = tempfile::tempdir().context("cannot make a temporary folder")?;
    let environment = coord_cuda::rank_environment(state.path()).or_refuse()?;
    let mut failed = Vec::new();
    for gpu in &gpus {
        let status = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .envs(environment.clone())
            .envs([(CHILD_VARIABLE, &gpu.uuid), ("CUDA_VISIBLE_DEVICES", &gpu.uuid)])
            .status()?;
        if !status.success() {
            failed.push(format!("{} ({status})", gpu.uuid));
        }
    }
    let (failures, count) = (failed.len(), gpus.len());
    ensure!(failures == 0, "{failures} of {count} GPUs failed: {}", failed.join(", "));
    Ok(())
}

fn check_only_gpu(gpu: &Gpu, flags: &CheckFlags) -> Result<()> {
    let (mut out, uuid) = (io::stdout(), &gpu.uuid);
    writeln!(out, "{uuid}: {} (sm_{})", gpu.name, gpu.architecture)?;
    let (mut passed, mut cases) = (0, 0);
    for precision in flags.precision.on(gpu)? {
        for Outcome { case, result } in outcomes(precision, flags.depth) {
            match &result {
                Ok(()) => writeln!(out, "ok      {precision} {case}")?,
                Err(error) => writeln!(out, "FAILED  {precision} {case}: {error:#}")?,
            }
            (passed, cases) = (passed + usize::from(result.is_ok()), cases + 1);
        }
    }
    writeln!(out, "{uuid}: {passed} of {cases} cases passed")?;
    ensure!(passed == cases, "{uuid} fails {} cases", cases - passed);
    Ok(())
}

fn outcomes(precision: Precision, extent: Extent) -> Vec<Outcome> {
    match CudaBackend::with_precision(0, precision) {
        Ok(mut gpu) => {
            extent.depths().iter().flat_map(|&depth| conformance::run(&mut gpu, depth)).collect()
        }
        Err(error) => vec![Outcome { case: "start".into(), result: Err(error) }],
    }
}
