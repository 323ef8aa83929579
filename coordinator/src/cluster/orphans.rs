//! Ends the ranks that a coordinator has left behind.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_proto::wire::Dismissal;
use coord_transport::{Keys, Role};
use futures_util::future::join_all;

use super::dial;
use crate::folder::{ClusterRecord, JobFolder};

/// For a job without a coordinator: has its ranks save to their workers and exit.
/// Returns the step of the newest checkpoint that a worker then holds.
pub async fn dismiss_orphans(folder: &Path) -> Result<Option<u64>> {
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
    let hosts = record.hosts();
    let results = join_all(hosts.iter().map(|host| dial::dismiss(host, &keys, &record.job))).await;
    let (mut newest, mut has_saved, mut unsaved, mut unreached) = (None, false, vec![], vec![]);
    for (host, result) in hosts.iter().zip(results) {
        match result {
            Ok(Dismissal { saved_step, error }) => {
                newest = newest.max(saved_step);
                has_saved |= saved_step.is_some() && error.is_none();
                unsaved.extend(error.map(|error| format!("{host}: {error}")));
                record.note_stopped(host, saved_step.is_some());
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
