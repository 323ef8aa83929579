//! `coord stop`: ends a job, or the ranks that its coordinator has left behind.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_cluster::hosts::Host;
use coord_cluster::pool;
use coord_folder::status::{self, State, Status};
use coord_folder::{ClusterRecord, JobFolder};
use coord_job::OrRefuse;
use coord_mirror::folder_to_read;
use coord_proto::wire::Dismissal;
use coord_telemetry::output;
use coord_transport::{Keys, Role};
use futures_util::future::join_all;

/// Waits for the job's end, and prints its state.
pub fn stop(output_dir: &Path) -> Result<()> {
    let folder = &folder_to_read(output_dir).or_refuse()?;
    let was_running = status::stop(folder)?;
    if !was_running {
        coord_os::runtime::block_on(async {
            match dismiss_orphans(folder).await? {
                Some(step) => tracing::info!(
                    "the job had no coordinator. Step {step} is saved on its hosts, from where the next launch resumes"
                ),
                None => tracing::info!("no job is running in {}", output_dir.display()),
            }
            Ok(())
        })?;
    }
    // The working folder of a job in S3 is gone by now.
    let Status { state, step, error, restarts, .. } = status::read(&folder_to_read(output_dir)?)?;
    let place = if restarts.is_some() { String::new() } else { format!(" at step {step}") };
    ensure!(
        !was_running || state != State::Failed,
        "the job failed{place}: {}",
        error.unwrap_or_default()
    );
    Ok(writeln!(output::Stdout, "{state}{place}")?)
}

/// For a job without a coordinator: has its ranks save to their workers and exit.
/// Returns the step of the newest checkpoint that a worker then holds.
async fn dismiss_orphans(folder: &Path) -> Result<Option<u64>> {
    if ClusterRecord::read(folder)?.is_none_or(|record| record.hosts.is_empty()) {
        return Ok(None);
    }
    let folder = JobFolder::claim(folder)?;
    let Some(mut record) = ClusterRecord::read(&folder.path())? else { return Ok(None) };
    if let Some(original) = record.original(&folder) {
        tracing::info!(
            "{} is a copy of {original}, whose ranks are left alone",
            folder.path().display()
        );
        return folder.note_orphans_stopped(None).map(|()| None);
    }
    let keys = Keys::load(&record.keys_folder, Role::Coordinator)
        .context("cannot reach the job's ranks")?;
    let hosts: Vec<_> = record.hosts.iter().map(Host::recorded).collect();
    let results = join_all(hosts.iter().map(|host| pool::dismiss(host, &keys, &record.job))).await;
    let mut newest = None;
    let mut has_saved = false;
    let mut unsaved = vec![];
    let mut unreached = vec![];
    for (host, result) in hosts.iter().zip(results) {
        match result {
            Ok(Dismissal { saved_step, error }) => {
                newest = newest.max(saved_step);
                has_saved |= saved_step.is_some() && error.is_none();
                unsaved.extend(error.map(|error| format!("{host}: {error}")));
                record.note_stopped(&host.to_record(), saved_step.is_some());
            }
            Err(error) => unreached.push(format!("{host}: {error:#}")),
        }
    }
    folder.write_cluster_record(&record)?;
    ensure!(
        unreached.is_empty(),
        "any ranks on these hosts train on, orphans until their --orphan_timeout:\n{}",
        unreached.join("\n")
    );
    ensure!(
        has_saved || unsaved.is_empty(),
        "the ranks have ended without a checkpoint:\n{}",
        unsaved.join("\n")
    );
    folder.note_orphans_stopped(newest)?;
    Ok(newest)
}
