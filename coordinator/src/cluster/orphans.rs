//! Ends the ranks that a coordinator has left behind.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_transport::{Keys, Role};
use futures_util::future::join_all;

use super::dial;
use crate::folder::{ClusterRecord, JobFolder};
use crate::hosts::Host;

impl ClusterRecord {
    /// Forgets each of `hosts` that is known to have no ranks left, and returns why others are not.
    pub(crate) async fn dismiss(&mut self, hosts: Vec<Host>, keys: &Keys) -> Vec<String> {
        let results = join_all(hosts.iter().map(|host| dial::dismiss(host, keys, &self.job))).await;
        let mut failures = vec![];
        for (host, result) in hosts.iter().zip(results) {
            match result {
                Ok(()) => self.forget(host),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        failures
    }
}

/// For a job without a coordinator: has its ranks save to their workers and exit.
/// Returns whether it could have had any.
pub async fn dismiss_orphans(folder: &Path) -> Result<bool> {
    if ClusterRecord::read(folder)?.is_none_or(|record| record.hosts().is_empty()) {
        return Ok(false);
    }
    let folder = JobFolder::claim(folder)?;
    let mut record = folder.cluster_record()?;
    let keys = Keys::load(&record.keys_folder, Role::Coordinator)
        .context("cannot reach the job's ranks")?;
    let failures = record.dismiss(record.hosts(), &keys).await;
    folder.write_cluster_record(&record)?;
    ensure!(
        failures.is_empty(),
        "any ranks on these hosts train on until their --orphan_timeout:\n{}",
        failures.join("\n")
    );
    folder.note_orphans_stopped()?;
    Ok(true)
}
