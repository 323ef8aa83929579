//! Files on their way to and from a worker: checkpoints in `collect` and `send`, a program's folders
//! in `trees`, and the blocks of shards in `blocks`. `direct`, `direct_blocks` and `download` spare
//! them the way through this process. Every transfer is checked, and ends when its host is lost.

mod blocks;
mod collect;
mod direct;
mod direct_blocks;
mod download;
mod send;
mod trees;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow};
use coord_checkpoint::Receipt;
use coord_os::files::cannot_write;
use coord_proto::wire::programs_client::ProgramsClient;
use coord_proto::wire::transfers_client::TransfersClient;
use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::{Extent, FileChunk, FileExtents, JobFile, JobFolder, file_chunk};
use coord_transport::{files, root_cause};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

pub use blocks::BlockReader;
pub use collect::Collection;
pub use send::send_state;
pub use trees::TRANSFERS_AT_ONCE;

/// The files of one worker, for as long as it is held.
#[derive(Clone)]
pub struct RemoteFiles {
    /// Differs for each time that a worker was held, since it keeps nothing in between.
    pub id: u64,
    /// Its host's.
    pub name: String,
    pub(crate) worker: WorkerClient<Channel>,
    pub(crate) transfers: TransfersClient<Channel>,
    /// On a connection of its own, so that no heartbeat waits behind a program's checkpoint.
    pub(crate) programs: ProgramsClient<Channel>,
    pub(crate) attachment: String,
    /// Closes when the worker is given up, so that no transfer waits for a silent host.
    pub(crate) link: watch::Receiver<()>,
    /// Whether it has hung on the job's folder.
    pub(crate) is_stuck: Arc<AtomicBool>,
    pub(crate) unreadable: Arc<direct_blocks::Pauses>,
    pub(crate) is_on_this_machine: bool,
}

/// A call broke off because its host did, and not because the worker refused it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(String);

pub(crate) fn call_failed(status: Status) -> anyhow::Error {
    anyhow!(crate::wording::of_paths(&root_cause(&status)))
}

impl RemoteFiles {
    /// `None` if the host was lost first.
    async fn unless_lost<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        let mut link = self.link.clone();
        tokio::select! {
            biased;
            _ = link.changed() => None,
            result = call => Some(result),
        }
    }

    fn job_file(&self, folder: &str, name: &str) -> JobFile {
        JobFile { attachment: self.attachment.clone(), folder: folder.into(), name: name.into() }
    }

    fn extents_of(&self, folder: &str, name: &str, extents: Vec<Extent>) -> FileExtents {
        FileExtents { file: Some(self.job_file(folder, name)), extents }
    }

    /// Copies a local file into one of the job's folders on the worker.
    pub async fn put_checkpoint_file(&self, path: &Path, folder: &str) -> Result<()> {
        let name = path.file_name().and_then(|name| name.to_str()).context("a file has no name")?;
        let heading = FileChunk { part: Some(file_chunk::Part::File(self.job_file(folder, name))) };
        let mut worker = self.worker.clone();
        let store = |chunks| async move { worker.put_file(chunks).await.map_err(call_failed) };
        let transfer = upload(heading, Some(path), |chunk| chunk, store);
        self.unless_lost(transfer).await.context("its host was lost")?
    }

    /// Copies extents of a file to their offsets in its namesake in the local folder `into`.
    async fn get_extents(&self, file: FileExtents, into: &Path) -> Result<()> {
        let name = &file.file.as_ref().context("a file has no name")?.name;
        let path = into.join(files::plain_name(name)?);
        let transfer = async {
            let chunks = self.transfers.clone().get_extents(file.clone()).await;
            let chunks = chunks.map_err(call_failed)?.into_inner();
            let mut options = tokio::fs::File::options();
            let opened = options.write(true).create(true).truncate(false).open(&path).await;
            let opened = opened.with_context(|| cannot_write(&path))?;
            files::receive_extents(chunks, opened, &path, &file.extents).await.map(drop)
        };
        self.unless_lost(transfer).await.context("its host was lost")?
    }

    async fn get_receipt(&self, folder: &str) -> Result<Receipt> {
        let folder = JobFolder { attachment: self.attachment.clone(), folder: folder.into() };
        let mut transfers = self.transfers.clone();
        let receipt = self.unless_lost(transfers.get_receipt(folder)).await;
        Receipt::from_json(
            &receipt.context("its host was lost")?.map_err(call_failed)?.get_ref().json,
        )
    }
}

/// Gives `store` a stream of `heading` and then the chunks of the file, if there is one.
async fn upload<Part, Reply, Call: Future<Output = Result<Reply>>>(
    heading: Part,
    file: Option<&Path>,
    wrap: fn(FileChunk) -> Part,
    store: impl FnOnce(ReceiverStream<Part>) -> Call,
) -> Result<()> {
    let (parts, queued) = mpsc::channel(2);
    let _ = parts.try_send(heading);
    let sending = async move {
        let Some(path) = file else { return Ok(()) };
        files::send(path, &parts, wrap).await
    };
    let (sent, stored) = tokio::join!(sending, store(queued.into()));
    sent.and(stored.map(drop))
}
