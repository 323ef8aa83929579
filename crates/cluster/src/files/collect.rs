//! Brings a checkpoint from the workers' disks into the job's folder.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{Extent, FILES, Receipt, TENSOR_FILES};
use coord_folder::Location;
use coord_folder::checkpoints::{Checkpoints, Draft};
use coord_job::{StateVersion, checkpoint_folder};
use coord_proto::wire::{self, FileExtents};
use coord_transport::files::WHOLE;
use futures_util::future::try_join_all;

use super::RemoteFiles;
use super::direct::Placed;

/// Attempts to collect a checkpoint into a folder that keeps moving.
const MAX_ATTEMPTS: u32 = 5;

pub struct Collection {
    /// One that has the checkpoint whole, or those whose parts make it whole.
    pub hosts: Vec<RemoteFiles>,
    pub is_in_parts: bool,
    pub version: StateVersion,
    pub checkpoints: Checkpoints,
    pub folder: Location,
}

/// What each host is to give, with no byte given twice.
struct Plan<'a> {
    shares: Vec<(&'a RemoteFiles, Vec<FileExtents>)>,
    /// Of all the parts. A whole checkpoint brings its own manifest.
    receipt: Option<Receipt>,
}

impl Collection {
    /// It starts again if the job's folder is moved or deleted meanwhile. An error has an
    /// [`std::io::Error`] among its causes only if that folder is at fault. Returns whether the
    /// checkpoint shares its space with the worker's copy.
    pub async fn run(self) -> Result<bool> {
        let plan = self.plan().await?;
        self.folder.await_return().await;
        // Whatever went wrong, streaming either works or has the words for it.
        if let Ok(is_linked) = self.place_directly(&plan).await {
            return Ok(is_linked);
        }
        let mut attempts = 1..MAX_ATTEMPTS;
        loop {
            self.folder.await_return().await;
            let scratch = self.folder.scratch();
            let was_there = scratch.is_dir();
            match self.stream(&plan).await {
                Err(_) if was_there && !scratch.is_dir() && attempts.next().is_some() => {}
                outcome => return outcome.map(|()| false),
            }
        }
    }

    async fn plan(&self) -> Result<Plan<'_>> {
        if !self.is_in_parts {
            let host = self.hosts.first().context("no host has it")?;
            let files =
                FILES.map(|name| host.extents_of(&self.version.folder(), name, vec![WHOLE]));
            return Ok(Plan { shares: vec![(host, files.into())], receipt: None });
        }
        let folder = &self.version.part_folder();
        let receipts = self.hosts.iter().map(|host| async move {
            host.get_receipt(folder).await.map_err(|error| self.blame(host, error))
        });
        let mut plan = Plan { shares: vec![], receipt: None };
        for (host, receipt) in self.hosts.iter().zip(try_join_all(receipts).await?) {
            let all = plan.receipt.get_or_insert_with(|| {
                let mut none = receipt.clone();
                none.files.iter_mut().for_each(|file| file.extents.clear());
                none
            });
            let new = all.merge(&receipt).map_err(|error| self.blame(host, error))?;
            let files = TENSOR_FILES.iter().zip(new).filter(|(_, new)| !new.is_empty());
            let files = files.map(|(name, new)| host.extents_of(folder, name, joined(&new)));
            plan.shares.push((host, files.collect()));
        }
        plan.shares.retain(|(_, files)| !files.is_empty());
        Ok(plan)
    }

    /// The hosts that reach the job's folder write there, and the others stream into the same draft.
    async fn place_directly(&self, plan: &Plan<'_>) -> Result<bool> {
        // Its name is never used again, so a worker that was given up can spoil no later draft.
        let draft = self.checkpoints.draft(&format!("direct-{}", uuid::Uuid::new_v4()))?;
        let into = draft.path();
        let placing = plan.shares.iter().map(|(host, files)| host.copy_out(files, &into));
        let placed = try_join_all(placing).await?;
        ensure!(placed.iter().any(|&it| it != Placed::Declined), "no host reaches the folder");
        let left = plan.shares.iter().zip(&placed).filter(|(_, it)| **it == Placed::Declined);
        try_join_all(left.map(|((host, files), _)| self.stream_from(host, files, &into))).await?;
        self.commit(draft, plan).await.map(|()| placed == [Placed::Linked])
    }

    async fn stream(&self, plan: &Plan<'_>) -> Result<()> {
        let draft = self.checkpoints.draft(&checkpoint_folder(self.version.step))?;
        let into = draft.path();
        let shares = plan.shares.iter().map(|(host, files)| self.stream_from(host, files, &into));
        try_join_all(shares).await?;
        self.commit(draft, plan).await
    }

    async fn stream_from(
        &self,
        host: &RemoteFiles,
        files: &[FileExtents],
        into: &Path,
    ) -> Result<()> {
        for file in files {
            host.get_extents(file.clone(), into).await.map_err(|error| self.blame(host, error))?;
        }
        Ok(())
    }

    async fn commit(&self, draft: Draft, plan: &Plan<'_>) -> Result<()> {
        let (checkpoints, receipt) = (self.checkpoints.clone(), plan.receipt.clone());
        let step = self.version.step;
        let commit = move || {
            receipt.map_or(Ok(()), |receipt| receipt.complete(&draft.path()))?;
            checkpoints.commit(&draft, step)
        };
        tokio::task::spawn_blocking(commit).await?
    }

    /// Says which of several hosts failed.
    fn blame(&self, host: &RemoteFiles, error: anyhow::Error) -> anyhow::Error {
        match self.hosts.len() > 1 && !error.is::<std::io::Error>() {
            true => error.context(format!("the part on {}", host.name)),
            false => error,
        }
    }
}

/// Neighbours become one, since a model may have thousands of small tensors.
fn joined(extents: &[(u64, Extent)]) -> Vec<wire::Extent> {
    let mut joined: Vec<wire::Extent> = vec![];
    for &(offset, Extent { bytes, .. }) in extents {
        match joined.last_mut() {
            Some(last) if last.offset + last.bytes == offset => last.bytes += bytes,
            _ => joined.push(wire::Extent { offset, bytes }),
        }
    }
    joined
}
