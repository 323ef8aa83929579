//! The job's folder on one worker.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::{FileChunk, JobFile, file_chunk};
use coord_transport::{files, root_cause};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

#[derive(Clone)]
pub struct RemoteFiles {
    pub(super) client: WorkerClient<Channel>,
    pub(crate) attachment: String,
    /// Closes when the worker is given up, so that no transfer waits for a silent host.
    pub(crate) link: watch::Receiver<()>,
}

pub(super) fn call_failed(status: Status) -> anyhow::Error {
    anyhow!(super::wording::of_paths(&root_cause(&status)))
}

async fn unless_lost(
    mut link: watch::Receiver<()>,
    transfer: impl Future<Output = Result<()>>,
) -> Result<()> {
    tokio::select! {
        result = transfer => result,
        _ = link.changed() => bail!("its host was lost"),
    }
}

impl RemoteFiles {
    fn file(&self, folder: &str, name: &str) -> JobFile {
        JobFile { attachment: self.attachment.clone(), folder: folder.into(), name: name.into() }
    }

    pub async fn put(&mut self, path: &Path, folder: &str) -> Result<()> {
        let name = path.file_name().and_then(|name| name.to_str()).context("a file has no name")?;
        let (chunks, queued) = mpsc::channel(2);
        chunks
            .send(FileChunk { part: Some(file_chunk::Part::File(self.file(folder, name))) })
            .await?;
        unless_lost(self.link.clone(), async {
            let sending = async move { files::send(path, &chunks, |chunk| chunk).await };
            let (sent, stored) =
                tokio::join!(sending, self.client.put_file(ReceiverStream::new(queued)));
            sent.and(stored.map(drop).map_err(call_failed))
        })
        .await
    }

    /// Copies a file into the local folder `into`, and syncs it.
    pub async fn get(&mut self, folder: &str, name: &str, into: &Path) -> Result<()> {
        let path = into.join(files::plain_name(name)?);
        unless_lost(self.link.clone(), async {
            let chunks =
                self.client.get_file(self.file(folder, name)).await.map_err(call_failed)?;
            let file = files::receive(chunks.into_inner(), &path).await?;
            file.sync_all().await.with_context(|| format!("cannot write {}", path.display()))
        })
        .await
    }
}
