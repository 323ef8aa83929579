//! `coord check-gpu`: holds every operation on each visible GPU, or on the CPU, to the reference.

use std::env;
use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use coord_compute::Backend;
use coord_compute::conformance::{self, Depth, Outcome, Progress};
use coord_compute::cpu::{CpuBackend, InstructionSet};
use coord_compute::cuda::CudaBackend;
use coord_job::{DeviceKind, Gpu, OrRefuse, Precision, PrecisionRequest, refuse};
use coord_telemetry::output::Stdout;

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
    /// cuda: each visible GPU; cpu: each instruction set of this machine's processor
    #[arg(long, value_enum, default_value_t = Device::Cuda)]
    device: Device,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    Cuda,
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

    fn on_cpu(self) -> Result<&'static [Precision]> {
        Ok(match self {
            Self::All => &[Precision::F32, Precision::Bf16],
            Self::Auto | Self::F32 => &[Precision::F32],
            Self::Bf16 => &[Precision::Bf16],
            Self::Fp16 => refuse!("the CPU does not compute in fp16; give --precision f32 or bf16"),
        })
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
    if flags.device == Device::Cpu {
        return check_cpu(flags);
    }
    let gpus = coord_nvidia::visible_gpus().or_refuse()?;
    let Some(first) = gpus.first() else {
        refuse!("no GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    };
    if env::var_os(CHILD_VARIABLE).is_some() {
        return check_only_gpu(first, flags);
    }
    gpus.iter().try_for_each(|gpu| flags.precision.on(gpu).map(drop))?;
    let state = coord_os::temporary::Folder::new().context("cannot make a temporary folder")?;
    let libraries = coord_nvidia::rank_libraries().or_refuse()?;
    let environment = coord_nvidia::rank_environment(&libraries, state.path()).or_refuse()?;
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
    writeln!(Stdout, "{}: {} (sm_{})", gpu.uuid, gpu.name, gpu.architecture)?;
    let mut outcomes = Vec::new();
    for precision in flags.precision.on(gpu)? {
        let open = || CudaBackend::with_precision(0, precision);
        outcomes.extend(run_cases(&precision.to_string(), open, flags.depth));
    }
    summarise(&gpu.uuid, &outcomes)
}

fn check_cpu(flags: &CheckFlags) -> Result<()> {
    let (precisions, mut outcomes) = (flags.precision.on_cpu()?, Vec::new());
    // More than one, so that the work is divided as in a job.
    let threads = 3;
    for set in InstructionSet::available() {
        for &precision in precisions {
            let open = || CpuBackend::with_instruction_set(threads, set)?.in_precision(precision);
            outcomes.extend(run_cases(&format!("{set} {precision}"), open, flags.depth));
        }
    }
    summarise("the CPU", &outcomes)
}

/// Prints each case as it starts, so that the last line names one that hangs or crashes.
fn run_cases<B: Backend>(
    label: &str,
    open: impl FnOnce() -> Result<B>,
    extent: Extent,
) -> Vec<Outcome> {
    // An output that fails is reported with the summary.
    let mut print = |progress: Progress<'_>| {
        let _ = match progress {
            Progress::Started(case) => writeln!(Stdout, "running {label} {case}"),
            Progress::Ended(Outcome { case, result }) => match result {
                Ok(()) => writeln!(Stdout, "ok      {label} {case}"),
                Err(error) => writeln!(Stdout, "FAILED  {label} {case}: {error:#}"),
            },
        };
    };
    print(Progress::Started("start"));
    match open() {
        Ok(mut backend) => {
            let run = |&depth| conformance::run_reporting(&mut backend, depth, &mut print);
            extent.depths().iter().flat_map(run).collect()
        }
        Err(error) => {
            let outcome = Outcome { case: "start".into(), result: Err(error) };
            print(Progress::Ended(&outcome));
            vec![outcome]
        }
    }
}

fn summarise(device: &str, outcomes: &[Outcome]) -> Result<()> {
    let (passed, cases) = (outcomes.iter().filter(|it| it.result.is_ok()).count(), outcomes.len());
    writeln!(Stdout, "{device}: {passed} of {cases} cases passed")?;
    ensure!(passed == cases, "{device} fails {} cases", cases - passed);
    Ok(())
}
