//! Disk, shared memory, and what could not be looked at.

use super::{Case, quoted};
use crate::facts::{FailedProbe, Probe};
use crate::rules::RULES;
use crate::verdict::Level::Warning;
use crate::verdict::Verdict;
use crate::wording::size;

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    let matters = |it: &&FailedProbe| it.probe != Probe::Adapters || !case.has_gpus();
    let unfinished = case.facts.failed_probes.iter().filter(matters).filter_map(unfinished);
    disk(case).into_iter().chain(shared_memory(case)).chain(unfinished).collect()
}

fn disk(case: &Case<'_>) -> Option<Verdict> {
    let wanted = RULES.coord.free_disk_gib << 30;
    let disk = case.facts.disk.as_ref().filter(|disk| disk.free_bytes < wanted)?;
    let message = format!(
        "only {} is free in {}, which may be too little for shards and checkpoints",
        size(disk.free_bytes),
        disk.path.display()
    );
    let fix = format!("Free {}, or use a folder on another disk", size(wanted));
    Some(Verdict::new(Warning, "disk_low", message).fix(fix))
}

fn shared_memory(case: &Case<'_>) -> Option<Verdict> {
    let wanted = RULES.coord.free_shared_memory_mib;
    let space = case.facts.shared_memory.as_ref().filter(|_| case.cards().count() > 1)?;
    let message = format!(
        "only {} of shared memory is free, which NCCL uses between the GPUs of a host",
        size(space.free_bytes)
    );
    let verdict = (space.free_bytes < wanted << 20)
        .then(|| Verdict::new(Warning, "shared_memory_low", message))?;
    let total = (space.total_bytes.saturating_sub(space.free_bytes) >> 20) + wanted;
    let command = format!("sudo mount -o remount,size={total}m {}", quoted(&space.path));
    let fix = format!("Start a container with --shm-size={total}m. Outside one, enlarge it");
    Some(verdict.fix(fix).command(command))
}

fn unfinished(FailedProbe { probe, failure }: &FailedProbe) -> Option<Verdict> {
    let what = match probe {
        Probe::Nvcc => "running nvcc",
        Probe::Adapters => "listing wgpu's adapters",
        Probe::Libraries => "checking the libraries",
        Probe::Files => "reading the file system",
        Probe::NvidiaSmi | Probe::Driver | Probe::Gpus => return None,
    };
    let verdict =
        Verdict::new(Warning, "not_checked", format!("{what} failed: {}", failure.message));
    Some(match failure.timed_out {
        true if *probe == Probe::Adapters => verdict.fix("Give it time with --timeout 30"),
        true => verdict.fix("Give a slow disk time with --timeout 30, or look for a dead mount"),
        false => verdict,
    })
}
