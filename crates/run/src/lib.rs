//! `coord run`: a user's own program on every rank, in torchrun's environment.

mod blame;
mod changes;
mod clocks;
mod collection;
mod command;
mod default_folder;
mod delivery;
mod driver;
mod environment;
mod group;
mod hosts;
mod lines;
mod outputs;
mod plan;
mod staging;
mod supervisor;
mod torn;

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_cluster::workers::{WorkerOptions, Workers};
use coord_folder::{Interruptions, JobFolder};
use coord_job::{OrRefuse, refuse};
use coord_os::privacy;

pub use command::{CommandLine, Program, Variables};
pub use group::Rules;
use plan::Plan;
pub use plan::{Checkpoints, RunOptions};

/// In the job's folder: the newest copy of the checkpoint folder, the one before, files that lost
/// their path to another, and saves that were not completed.
const COLLECTION_FOLDERS: [&str; 4] =
    ["checkpoint", "checkpoint.previous", "checkpoint.hosts", "checkpoint.torn"];
/// Holds the id under which the workers keep the files of the runs in this folder.
const ID_FILE: &str = ".coord-run-id";

pub fn run(options: RunOptions) -> Result<()> {
    if cfg!(windows) {
        refuse!("`coord run` does not work on Windows. Run it under WSL2");
    }
    if let Some(output_dir) = options.output_dir.clone() {
        return run_in(options, &output_dir);
    }
    let output_dir = default_folder::make(options.copy.is_some()).or_refuse()?;
    let result = run_in(options, &output_dir);
    // Only a run that was refused leaves nothing in it.
    if std::fs::read_dir(&output_dir).is_ok_and(|entries| entries.count() <= 1) {
        let _ = std::fs::remove_dir_all(&output_dir);
    }
    result
}

fn run_in(options: RunOptions, output_dir: &Path) -> Result<()> {
    let shards = plan::find_shards(&options.input_files).or_refuse()?;
    let users_umask = keep_private_as(&shards, output_dir);
    let mut folder = JobFolder::claim(output_dir).or_refuse()?;
    coord_dashboard::serve(&mut folder, options.page_listen)?;
    let mut plan = Plan::new(options, shards, users_umask, &folder).or_refuse()?;
    let keys = plan.options.keys.clone().map_or_else(coord_transport::ensure_default_keys, Ok);
    let keys = keys.or_refuse()?;
    coord_os::runtime::block_on(async {
        let mut interruptions = Interruptions::listen(&folder)?;
        let options = WorkerOptions {
            keys: &keys,
            device: plan.options.device,
            takes_adapters: false,
            local_ranks: None,
            cpu_slots: plan.options.cpu_slots,
            folder: folder.location(),
        };
        let workers = tokio::select! {
            workers = Workers::start(plan.options.source.clone(), options) => workers.or_refuse()?,
            () = interruptions.stop() => return folder.note_early_stop().and(Err(stopped())),
        };
        let mut spec = workers.cluster_spec(None);
        spec.request.is_for_programs = true;
        let running = async {
            hosts::choose(&mut spec, &mut plan).or_refuse()?;
            driver::run(&plan, &spec, &folder, interruptions).await
        };
        workers.run_during(running).await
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

/// The error of a run that was stopped. As under torchrun, status 0 is only for one that finished.
fn stopped() -> anyhow::Error {
    anyhow::anyhow!("stopped before the program had finished")
}

fn bytes_of(text: impl AsRef<std::ffi::OsStr>) -> Vec<u8> {
    text.as_ref().as_encoded_bytes().into()
}
