//! `coord check-gpu`: holds every operation on each visible GPU to the reference.

use std::env;
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use coord_compute::Backend;
use coord_compute::conformance::{self, Depth, Outcome};
use coord_compute::cuda::CudaBackend;
use coord_job::{OrRefuse, refuse};

/// Set in the process that checks one GPU.
const CHILD_VARIABLE: &str = "COORD_CHECKED_GPU";

/// Runs this program again for each GPU, since the libraries' path is read only at the start.
pub fn run() -> Result<()> {
    if let Ok(uuid) = env::var(CHILD_VARIABLE) {
        return check_only_gpu(&uuid);
    }
    let gpus = coord_cuda::visible_gpus().or_refuse()?;
    if gpus.is_empty() {
        refuse!("no GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    }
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

fn check_only_gpu(uuid: &str) -> Result<()> {
    let mut backend = CudaBackend::new(0)?;
    let mut out = io::stdout();
    writeln!(out, "{uuid}: {}", backend.description())?;
    let outcomes = conformance::run(&mut backend, Depth::Full);
    for Outcome { case, result } in &outcomes {
        match result {
            Ok(()) => writeln!(out, "ok      {case}")?,
            Err(error) => writeln!(out, "FAILED  {case}: {error:#}")?,
        }
    }
    let (passed, cases) = (outcomes.iter().filter(|it| it.result.is_ok()).count(), outcomes.len());
    writeln!(out, "{uuid}: {passed} of {cases} cases passed")?;
    ensure!(passed == cases, "{uuid} gives wrong results");
    Ok(())
}
