//! `coord check-gpu`: holds every operation on each visible GPU, or on the CPU, to the reference.

use std::env;
use std::io::Write;
use std::process::Command;
use std::thread::available_parallelism;

use anyhow::{Context, Result, ensure};
use coord_compute::Backend;
use coord_compute::conformance::{self, Depth, Oracle, Outcome, Progress, REFERENCE};
use coord_cpu::{CpuBackend, InstructionSet};
use coord_cuda::CudaBackend;
use coord_job::Precision::{self, Bf16, F32, Fp16};
use coord_job::{Adapter, BUILT_WITHOUT_WGPU, DeviceKind, Gpu, OrRefuse, PrecisionRequest, refuse};
use coord_telemetry::output::Stdout;

use crate::wgpu;

/// Set in the process that checks one GPU, to its UUID.
const CHILD_VARIABLE: &str = "COORD_CHECKED_GPU";

const CPU: Oracle = || Ok(Box::new(CpuBackend::new(available_parallelism()?.get())?));

pub struct DeviceCheck {
    /// `None` asks for each precision that the device has.
    pub precision: Option<PrecisionRequest>,
    pub depths: &'static [Depth],
}

impl DeviceCheck {
    /// Runs this program again for each GPU, since the libraries' path is read only at the start.
    pub fn on_gpus(&self) -> Result<()> {
        let gpus = coord_nvidia::visible_gpus().or_refuse()?;
        let Some(first) = gpus.first() else {
            refuse!(
                "no GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES. For another maker's, give --device wgpu"
            );
        };
        if env::var_os(CHILD_VARIABLE).is_some() {
            return self.on_only_gpu(first);
        }
        gpus.iter().try_for_each(|gpu| self.precisions(gpu).map(drop))?;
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
        let failures = failed.len();
        ensure!(failures == 0, "{failures} of {} GPUs failed: {}", gpus.len(), failed.join(", "));
        Ok(())
    }

    fn precisions(&self, gpu: &Gpu) -> Result<Vec<Precision>> {
        let Some(request) = self.precision else {
            let mut all = vec![F32, Bf16, Fp16];
            all.retain(|precision| precision.first_architecture() <= gpu.architecture);
            return Ok(all);
        };
        Ok(vec![request.resolve(None, DeviceKind::Cuda, std::slice::from_ref(gpu))?])
    }

    fn on_only_gpu(&self, gpu: &Gpu) -> Result<()> {
        writeln!(Stdout, "{}: {} (sm_{})", gpu.uuid, gpu.name, gpu.architecture)?;
        let mut outcomes = Vec::new();
        for precision in self.precisions(gpu)? {
            let open = || Ok(Box::new(CudaBackend::with_precision(0, precision)?) as _);
            outcomes.extend(self.run_cases(&precision.to_string(), open));
        }
        summarise(&gpu.uuid, &outcomes)
    }

    /// Those that `--device wgpu` would train on.
    pub fn on_adapters(&self) -> Result<()> {
        let all = wgpu::adapters().context(BUILT_WITHOUT_WGPU).or_refuse()?;
        let gpus = Adapter::asked_for(&all, 1);
        if gpus.is_empty() {
            refuse!("wgpu finds no GPU, because {}", Adapter::why_none_is_usable(Some(&all)));
        }
        let mut outcomes = Vec::new();
        for gpu in &gpus {
            writeln!(Stdout, "{}: {}", gpu.uuid, gpu.name)?;
            let resolve = |it: PrecisionRequest| {
                it.resolve(None, DeviceKind::Wgpu, std::slice::from_ref(gpu))
            };
            let mut precisions = match self.precision {
                Some(request) => vec![resolve(request)?],
                None => vec![F32, resolve(PrecisionRequest::Sixteen)?],
            };
            precisions.dedup();
            for precision in precisions {
                outcomes.extend(
                    self.run_cases(&precision.to_string(), || wgpu::open(&gpu.uuid, precision)),
                );
            }
        }
        summarise(&Vec::from_iter(gpus.iter().map(|gpu| &*gpu.uuid)).join(", "), &outcomes)
    }

    pub fn on_cpu(&self) -> Result<()> {
        let precisions = match self.precision {
            None => vec![F32, Bf16],
            Some(PrecisionRequest::Exactly(Fp16)) => {
                refuse!("the CPU does not compute in fp16; give --precision f32 or bf16")
            }
            Some(PrecisionRequest::Exactly(precision)) => vec![precision],
            Some(_) => vec![F32],
        };
        // More than one, so that the work is divided as in a job.
        let threads = 3;
        let mut outcomes = Vec::new();
        for set in InstructionSet::available() {
            for &precision in &precisions {
                let cpu =
                    || CpuBackend::with_instruction_set(threads, set)?.in_precision(precision);
                let open = || Ok(Box::new(cpu()?) as _);
                outcomes.extend(self.run_cases(&format!("{set} {precision}"), open));
            }
        }
        summarise("the CPU", &outcomes)
    }

    /// Prints each case as it starts, so that the last line names one that hangs or crashes.
    fn run_cases(
        &self,
        label: &str,
        open: impl FnOnce() -> Result<Box<dyn Backend>>,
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
        let mut backend = match open() {
            Ok(backend) => backend,
            Err(error) => {
                let outcome = Outcome { case: "start".into(), result: Err(error) };
                print(Progress::Ended(&outcome));
                return vec![outcome];
            }
        };
        let run = |&depth: &Depth| {
            let oracle = if depth == Depth::Production { CPU } else { REFERENCE };
            conformance::run_against(oracle, &mut *backend, depth, |_| true, &mut print)
        };
        self.depths.iter().flat_map(run).collect()
    }
}

fn summarise(device: &str, outcomes: &[Outcome]) -> Result<()> {
    let cases = outcomes.len();
    let passed = outcomes.iter().filter(|it| it.result.is_ok()).count();
    writeln!(Stdout, "{device}: {passed} of {cases} cases passed")?;
    ensure!(passed == cases, "{device} fails {} cases", cases - passed);
    Ok(())
}
