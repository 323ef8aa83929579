//! Whether there is a driver, and whether it works.

use coord_job::Adapter;

use super::Case;
use crate::facts::{Facts, Failure, Probe};
use crate::gather::WSL_FOLDER;
use crate::rules::RULES;
use crate::verdict::Level::{Note, Problem, Warning};
use crate::verdict::Verdict;

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    let trouble = silence(case.facts)
        .or_else(|| linux_driver_in_wsl(case.facts))
        .or_else(|| mismatch(case.facts))
        .or_else(|| age(case))
        .or_else(|| absence(case))
        .or_else(|| other_failure(case.facts))
        .or_else(|| wsl_limits(case));
    let explains_smi = trouble.as_ref().is_some_and(|verdict| verdict.level == Problem);
    trouble.into_iter().chain(smi_alone(case.facts).filter(|_| !explains_smi)).collect()
}

fn slow(facts: &Facts, verdict: Verdict) -> Verdict {
    if facts.system.has_windows_driver() {
        return verdict.fix("Give it time with --timeout 30. If it hangs, restart Windows");
    }
    verdict
        .fix("If it is only slow to wake, keep it awake, or give it time with --timeout 30. If it hangs, look for Xid in dmesg, and reboot")
        .command("sudo nvidia-smi --persistence-mode=1")
}

fn shows_signs_of_nvidia(facts: &Facts) -> bool {
    let has_driver = facts.driver.version.is_some() || facts.driver.cuda.is_some();
    let has_cards = facts.system.cards_on_bus > 0 || !facts.gpus.is_empty();
    has_driver || has_cards || facts.failure(Probe::NvidiaSmi).is_some()
}

fn silence(facts: &Facts) -> Option<Verdict> {
    let mut failures = [Probe::Driver, Probe::Gpus].into_iter().filter_map(|it| facts.failure(it));
    let Failure { message, .. } = failures.find(|failure| failure.timed_out)?;
    if !shows_signs_of_nvidia(facts) {
        let verdict =
            Verdict::new(Warning, "not_checked", format!("looking for GPUs gave {message}"));
        return Some(verdict.fix("Give a busy machine time with --timeout 30"));
    }
    let message = format!("NVIDIA's driver gave {message}");
    Some(slow(facts, Verdict::new(Problem, "driver_silent", message)))
}

fn linux_driver_in_wsl(facts: &Facts) -> Option<Verdict> {
    let file = facts.driver.file.as_ref().filter(|_| facts.system.is_wsl)?;
    (!facts.sees_gpus() && !file.to_string_lossy().contains("/wsl/")).then(|| {
        let message = format!(
            "{} is a Linux driver's, and hides the Windows driver that WSL2 uses",
            file.display()
        );
        Verdict::new(Problem, "wsl_linux_driver", message)
            .fix("Remove the Linux driver's packages. Until then, put WSL2's own first")
            .command(format!("export LD_LIBRARY_PATH={WSL_FOLDER}:$LD_LIBRARY_PATH"))
    })
}

fn wsl_limits(case: &Case<'_>) -> Option<Verdict> {
    let message = "under WSL2 the driver is that of Windows: pinned memory is limited, the \
        processes on a GPU may not be listed, and NCCL is known to fail between some GPUs";
    (case.facts.system.is_wsl && case.has_gpus()).then(|| {
        Verdict::new(Note, "wsl_limits", message)
            .fix("Upgrade the driver only in Windows. If several GPUs fail, set COORD_NCCL=0")
    })
}

fn mismatch(facts: &Facts) -> Option<Verdict> {
    let says_so =
        |probe| facts.failure(probe).is_some_and(|it| it.message.contains("version mismatch"));
    (says_so(Probe::Gpus) || says_so(Probe::NvidiaSmi) && facts.gpus.is_empty()).then(|| {
        let message =
            "NVIDIA's kernel module and libraries differ in version, as they do after an upgrade";
        Verdict::new(Problem, "driver_mismatch", message)
            .fix("Reboot, to load the new module")
            .command("sudo reboot")
    })
}

fn age(case: &Case<'_>) -> Option<Verdict> {
    let facts = case.facts;
    let needed = &RULES.coord.oldest_cuda;
    let predates_wsl = facts.system.is_wsl
        && facts.driver.version.as_ref().is_some_and(|it| *it < RULES.wsl.oldest_driver);
    (predates_wsl || !case.driver_runs(needed)).then(|| {
        let message =
            format!("{} is too old for coord, which needs CUDA {needed}", case.driver_in_words());
        case.with_driver_for(needed, Verdict::new(Problem, "driver_too_old", message))
    })
}

fn absence(case: &Case<'_>) -> Option<Verdict> {
    let facts = case.facts;
    let runs = facts.sees_gpus() || facts.driver.version.is_some();
    if runs && let Some(failure) = facts.failure(Probe::Driver) {
        let message = format!("the driver runs, but its library does not: {}", failure.message);
        let fix = "Take any `stubs` folder off LD_LIBRARY_PATH. Start a container with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility";
        return Some(Verdict::new(Problem, "driver_library", message).fix(fix));
    }
    if !facts.gpus.is_empty()
        || facts.driver.version.is_some()
        || facts.system.cards_on_bus == 0 && facts.visible_gpus.is_none()
    {
        return None;
    }
    let needed = &RULES.coord.oldest_cuda;
    Some(match (facts.system.cards_on_bus, case.needs_gpus) {
        (1.., _) if facts.driver.cuda.is_some() && facts.visible_gpus.is_some() => return None,
        (1.., _) => {
            let message = "NVIDIA's cards are on the bus, but no driver runs them (or this container was started without --gpus)";
            case.with_driver_for(needed, Verdict::new(Problem, "no_driver", message))
        }
        _ if facts.driver.cuda.is_some() && facts.system.cuda_visible_devices.is_some() => {
            return None;
        }
        (0, true) => {
            Verdict::new(Problem, "no_gpu", "there is no NVIDIA GPU, so the worker offers nothing")
                .fix("To train on its processors, start coord-worker with --cpu_slots 1")
        }
        (0, false) if takes_adapters(facts) => {
            Verdict::new(Note, "no_gpu", "there is no NVIDIA GPU, so coord trains through wgpu")
        }
        (0, false) => {
            let verdict =
                Verdict::new(Note, "no_gpu", "there is no NVIDIA GPU, so coord trains on the CPU");
            if facts.system.is_wsl { case.with_driver_for(needed, verdict) } else { verdict }
        }
    })
}

fn takes_adapters(facts: &Facts) -> bool {
    facts.system.cuda_visible_devices.is_none()
        && !Adapter::taken_unasked(&facts.adapters).is_empty()
}

/// The message is that of a launch, and has its own fix.
fn other_failure(facts: &Facts) -> Option<Verdict> {
    Some(Verdict::new(Problem, "gpus_unusable", &facts.failure(Probe::Gpus)?.message))
}

fn smi_alone(facts: &Facts) -> Option<Verdict> {
    let failure = facts.failure(Probe::NvidiaSmi)?;
    let message =
        format!("nvidia-smi failed, so who uses the GPUs is not known: {}", failure.message);
    let verdict = Verdict::new(Warning, "nvidia_smi", message);
    Some(if failure.timed_out {
        slow(facts, verdict)
    } else {
        verdict.fix("Reinstall it with the driver")
    })
}
