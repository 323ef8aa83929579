//! Has a worker that shares the job's folder write and read there itself.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_checkpoint::TENSOR_FILES;
use coord_proto::wire::{CopyOut, FileExtents, Grant, JobFolder, LinkIn};
use coord_transport::grant;

use super::{RemoteFiles, call_failed};

/// A worker that shows no progress for this long is stuck on a file system, and is not asked again.
const SILENCE: Duration = Duration::from_secs(120);
/// The worker holds each open, and may often have only 1,024.
const MAX_LINKED_FILES: usize = 512;

/// What a worker has done with its share of a checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub enum Placed {
    /// It cannot reach the draft, and has touched nothing.
    Declined,
    Copied,
    /// The draft's tensors take no space of their own.
    Linked,
}

impl RemoteFiles {
    async fn unless_stuck<T>(&self, call: impl Future<Output = T>) -> Result<T> {
        ensure!(!self.is_stuck.load(Ordering::Relaxed), "it was stuck on the job's folder");
        let call = self.unless_lost(tokio::time::timeout(SILENCE, call));
        let Ok(answer) = call.await.context("its host was lost")? else {
            self.is_stuck.store(true, Ordering::Relaxed);
            let name = &self.name;
            tracing::warn!(
                "{name} was stuck on the job's folder for {SILENCE:?}, so its files are now streamed"
            );
            bail!("it is stuck on the job's folder");
        };
        Ok(answer)
    }

    /// Has the worker put its `files` into `draft`, which lies in the scratch folder.
    pub(super) async fn copy_out(&self, files: &[FileExtents], draft: &Path) -> Result<Placed> {
        if self.is_stuck.load(Ordering::Relaxed) {
            return Ok(Placed::Declined);
        }
        for file in files.iter().filter_map(|it| it.file.as_ref()) {
            File::options().append(true).create(true).open(draft.join(&file.name))?;
        }
        let attachment = self.attachment.clone();
        let granted =
            Grant { attachment: attachment.clone(), draft: grant::to_wire(draft)?, files: vec![] };
        let granted = grant::write(&granted, coord_os::files::parent_of(draft))?;
        let request = CopyOut { attachment, grant: grant::to_wire(&granted)?, files: files.into() };
        let mut progress = match self.unless_stuck(self.transfers.clone().copy_out(request)).await?
        {
            Ok(progress) => progress.into_inner(),
            Err(status) if status.code() == tonic::Code::FailedPrecondition => {
                return Ok(Placed::Declined);
            }
            Err(status) => return Err(call_failed(status)),
        };
        let mut links = 0;
        while let Some(copied) =
            self.unless_stuck(progress.message()).await?.map_err(call_failed)?
        {
            links += usize::from(copied.is_linked);
        }
        Ok(if links == TENSOR_FILES.len() { Placed::Linked } else { Placed::Copied })
    }

    /// Has the worker make one of the job's folders there from links to these local files.
    pub(super) async fn link_in(
        &self,
        files: &[PathBuf],
        folder: &str,
        scratch: &Path,
    ) -> Result<()> {
        ensure!(files.len() <= MAX_LINKED_FILES, "they are too many");
        let describe = |path: &PathBuf| grant::describe(path, &path.metadata()?);
        let attachment = self.attachment.clone();
        let files = files.iter().map(describe).collect::<Result<_>>()?;
        let granted = Grant { attachment: attachment.clone(), draft: vec![], files };
        let granted = grant::write(&granted, scratch)?;
        let folder = Some(JobFolder { attachment, folder: folder.into() });
        let request = LinkIn { folder, grant: grant::to_wire(&granted)? };
        self.unless_stuck(self.transfers.clone().link_in(request)).await?.map_err(call_failed)?;
        Ok(())
    }
}
