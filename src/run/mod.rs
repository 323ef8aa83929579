//! `coord run`: turns flags into a plan, refuses what cannot work, and hands over to the coordinator.

mod command;
mod default_folder;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_config::flags::Device;
use coord_config::{Ranks, log_ignored};
use coord_coordinator::folder::JobFolder;
use coord_coordinator::hosts::Host;
use coord_coordinator::placement::{Member, Wishes};
use coord_coordinator::programs::{self, COLLECTION_FOLDERS, Checkpoints, Code, Plan, Rules};
use coord_coordinator::{Interruptions, Site};
use coord_data::check_shard_count;
use coord_job::{OrRefuse, counted, refuse};
use coord_os::privacy;
use coord_shard_tool::{expand_inputs, without_vocabulary};

use crate::cli::run_flags::{RanksPerHost, RunFlags};
use crate::workers::{Source, Wanted, Workers};

pub fn run(flags: &RunFlags) -> Result<()> {
    if cfg!(windows) {
        refuse!("`coord run` does not work on Windows. Run it under WSL2");
    }
    flags.unused.given().for_each(|(flag, why)| log_ignored(flag, why));
    if let Some(output_dir) = &flags.output_dir {
        return run_in(flags, output_dir);
    }
    let output_dir = default_folder::make(flags.copy.is_some()).or_refuse()?;
    let result = run_in(flags, &output_dir);
    // Only a run that was refused leaves nothing in it.
    if std::fs::read_dir(&output_dir).is_ok_and(|entries| entries.count() <= 1) {
        let _ = std::fs::remove_dir_all(&output_dir);
    }
    result
}

fn run_in(flags: &RunFlags, output_dir: &Path) -> Result<()> {
    let shards = shards(&flags.input_file).or_refuse()?;
    let users_umask = keep_private_as(&shards, output_dir);
    let mut folder = JobFolder::claim(output_dir).or_refuse()?;
    crate::cli::watching::serve_page(&flags.page, &mut folder)?;
    let source = source(flags).or_refuse()?;
    let plan = plan(flags, &source, shards, users_umask, &folder).or_refuse()?;
    let keys = flags.keys.clone().map_or_else(coord_transport::ensure_default_keys, Ok);
    let keys = keys.or_refuse()?;
    crate::runtime::block_on(async {
        let mut interruptions = Interruptions::listen(&folder)?;
        let (device, cpu_slots) = (device(flags), cpu_slots(flags));
        let wanted =
            Wanted { keys: &keys, device, local_ranks: None, cpu_slots, folder: folder.location() };
        let workers = tokio::select! {
            workers = Workers::start(source, wanted) => workers.or_refuse()?,
            () = interruptions.stop() => return folder.note_early_stop().and(Err(programs::stopped())),
        };
        let hosts = workers.hosts.clone();
        workers.attend(start(flags, plan, hosts, keys, &folder, interruptions)).await
    })
}

/// Returns the user's umask, if ours is now narrower.
fn keep_private_as(shards: &[PathBuf], output_dir: &Path) -> Option<u32> {
    let users = privacy::current_mask();
    privacy::inherit_from(shards, output_dir);
    let is_narrower = privacy::current_mask() != users;
    if is_narrower {
        // The logs of an earlier run are added to, and so keep their modes.
        privacy::close_folder(&output_dir.join("logs"));
    }
    is_narrower.then_some(users)
}

fn source(flags: &RunFlags) -> Result<Source> {
    if !flags.standalone {
        let source = Source::of(&flags.workers, flags.nodes.as_deref(), None)?;
        // Started on every host, as torchrun is, each would train alone.
        let awaits_others =
            flags.unused.rdzv_endpoint.is_some() && flags.nnodes.is_some_and(|(_, most)| most > 1);
        ensure!(
            !awaits_others || !matches!(source, Source::Local),
            "no other host can join through --rdzv_endpoint: `coord run` is typed once, not on every host. List the hosts in --nodes"
        );
        return Ok(source);
    }
    ensure!(
        flags.nodes.is_none(),
        "--standalone means this machine alone. Leave it or --nodes out"
    );
    Ok(Source::Local)
}

async fn start(
    flags: &RunFlags,
    mut plan: Plan,
    mut hosts: Vec<Host>,
    keys_folder: PathBuf,
    folder: &JobFolder,
    interruptions: Interruptions,
) -> Result<()> {
    let (fewest, most) = flags.nnodes.unwrap_or((hosts.len(), hosts.len()));
    if fewest > hosts.len() {
        coord_job::refuse!(
            "--nnodes asks for {fewest} hosts, but the run has only {}. List them all in a file for --nodes: `coord run` is typed once, not on every host",
            hosts.len()
        );
    }
    hosts.truncate(most);
    plan.rules.min_hosts = fewest;
    let device = device(flags).kind();
    let site =
        Site { hosts, hosts_file: None, keys_folder, wishes: Wishes { device, threads: None } };
    let approve = |places: &[Member]| approve(&plan, places, &folder.path());
    programs::run(&plan, site, folder, interruptions, approve).await
}

fn approve(plan: &Plan, places: &[Member], output_dir: &Path) -> Result<()> {
    let gpus = places[0].visible_gpus.len();
    if plan.is_local && (1..places.len()).contains(&gpus) {
        let (ranks, gpus) = (places.len(), counted(gpus, "GPU"));
        tracing::warn!("{ranks} ranks share {gpus}, which NCCL does not allow");
    }
    if plan.shards.is_empty() {
        return Ok(());
    }
    let (count, device) = (places.len(), places[0].device());
    let ranks = Ranks { count, device, gpus: vec![], are_all_there: true };
    check_shard_count(&plan.shards, &ranks, output_dir)
}

fn device(flags: &RunFlags) -> Device {
    match flags.nproc_per_node {
        Some(RanksPerHost::Gpu) => Device::Cuda,
        Some(RanksPerHost::Cpu) => Device::Cpu,
        _ => flags.device,
    }
}

/// What a worker that the run starts itself offers, if it has no GPU.
fn cpu_slots(flags: &RunFlags) -> u32 {
    match flags.nproc_per_node {
        Some(RanksPerHost::Count(count)) => count,
        Some(_) => std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
        None => 1,
    }
}

fn plan(
    flags: &RunFlags,
    source: &Source,
    shards: Vec<PathBuf>,
    users_umask: Option<u32>,
    folder: &JobFolder,
) -> Result<Plan> {
    ensure!(
        folder.recipe()?.is_none(),
        "{} holds a job of `coord launch`. Choose another --output_dir",
        folder.path().display()
    );
    let code = flags.copy.as_deref().map(|code| Code::list(code, &folder.path()).context("--copy"));
    let working_folder = match (&flags.workdir, &code) {
        (given, Some(_)) => given.clone().unwrap_or_default(),
        (given, None) => std::path::absolute(given.as_deref().unwrap_or(Path::new(".")))?,
    };
    Ok(Plan {
        program: command::program(flags),
        environment: command::variables(flags)?,
        ranks_per_host: match flags.nproc_per_node {
            Some(RanksPerHost::Count(count)) => Some(count),
            _ => None,
        },
        is_local: matches!(source, Source::Local),
        umask: users_umask.filter(|_| matches!(source, Source::Local | Source::Slurm { .. })),
        checkpoints: checkpoints(flags, &working_folder, &folder.path())?,
        working_folder,
        code: code.transpose()?,
        shards,
        master_address: flags.master_addr.clone(),
        master_port: flags.master_port,
        role: flags.role.clone(),
        run_id: flags.rdzv_id.clone(),
        rules: Rules {
            min_hosts: 1,
            max_restarts: flags.max_restarts,
            grace: flags.grace_period,
            silence_timeout: flags.silence_timeout,
            join_timeout: flags.join_timeout,
        },
        heartbeat_timeout: flags.heartbeat_timeout,
        virtual_local_rank: flags.virtual_local_rank,
        signals_to_handle: flags.signals_to_handle.clone(),
        shown_local_ranks: flags.local_ranks_filter.clone(),
        line_prefix: flags.log_line_prefix_template.clone(),
    })
}

fn shards(patterns: &[String]) -> Result<Vec<PathBuf>> {
    if patterns.is_empty() {
        return Ok(vec![]);
    }
    let shards =
        expand_inputs(patterns).context("--input_file, whose list ends at a flag or at --")?;
    let shards = without_vocabulary(shards, None);
    for shard in &shards {
        let name = shard.display();
        ensure!(shard.is_file(), "--input_file: {name} is not a plain file. Save it as one");
        ensure!(
            !std::path::absolute(shard)?.to_string_lossy().contains([',', '\n']),
            "--input_file: the path of {name} has a comma or a line break, and these separate a rank's shards. Rename it"
        );
    }
    Ok(shards)
}

fn checkpoints(flags: &RunFlags, working: &Path, output_dir: &Path) -> Result<Option<Checkpoints>> {
    let Some(folder) = flags.checkpoint_dir.clone() else { return Ok(None) };
    let (here, output_dir) = (working.join(&folder), output_dir.canonicalize()?);
    if here.is_absolute() {
        let here = resolved(&here);
        let is_collection = |name: &&str| here.starts_with(output_dir.join(name));
        ensure!(
            !output_dir.starts_with(&here) && !COLLECTION_FOLDERS.iter().any(is_collection),
            "--checkpoint_dir {} would be collected into itself, under --output_dir. Keep the two apart",
            folder.display()
        );
    }
    Ok(Some(Checkpoints { folder, interval: flags.collect_interval }))
}

/// Without links, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let real = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(real).unwrap_or_else(|| path.into())
}
