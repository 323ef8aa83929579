//! The gRPC calls by which a job's state leaves this host, and those that spare it the way through
//! the coordinator.

mod copy_out;
mod link_in;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::transfers_server::{Transfers, TransfersServer};
use coord_proto::wire::{
    Copied, CopyOut, Empty, FileChunk, FileExtents, Grant, JobFolder, LinkIn, Receipt,
};
use coord_transport::files::plain_name;
use coord_transport::grant;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use crate::host::Host;
use crate::replies::{refusal, stream_extents};
use crate::{metrics, store};

pub struct TransferService(Arc<Host>);

pub fn server(host: Arc<Host>) -> TransfersServer<TransferService> {
    TransfersServer::new(TransferService(host)).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// For work on a shared file system. One that hangs must not use up the runtime's threads.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().spawn(move || done.send(work()))?;
    result.await?
}

impl TransferService {
    /// Fails unless this worker may go round the coordinator that has this secret.
    fn check_direct(&self, attachment: &str) -> Result<()> {
        ensure!(!self.0.is_stream_only, "this worker has --stream_only");
        self.0.attached(attachment, |_| ())
    }

    async fn read_grant(&self, attachment: &str, path: &[u8]) -> Result<Grant> {
        self.check_direct(attachment)?;
        let (attachment, path) = (attachment.to_owned(), grant::from_wire(path));
        on_own_thread(move || grant::read(&path, &attachment)).await
    }

    async fn make_links(&self, LinkIn { folder, grant }: LinkIn) -> Result<()> {
        let folder = folder.unwrap_or_default();
        let files = self.read_grant(&folder.attachment, &grant).await?.files;
        let bytes: u64 = files.iter().map(|file| file.bytes).sum();
        let files = on_own_thread(move || files.iter().map(grant::open).collect()).await?;
        let job = self.0.job_folder(&folder.attachment)?;
        store::remove_incoming(&job, "");
        link_in::link_in(files, &job.join(plain_name(&folder.folder)?))?;
        metrics::note(|it| it.direct.weights += bytes);
        Ok(())
    }
}

#[tonic::async_trait]
impl Transfers for TransferService {
    type GetExtentsStream = ReceiverStream<tonic::Result<FileChunk>>;
    type CopyOutStream = ReceiverStream<tonic::Result<Copied>>;

    async fn get_receipt(&self, request: Request<JobFolder>) -> tonic::Result<Response<Receipt>> {
        let (host, named) = (self.0.clone(), request.into_inner());
        let read = move || {
            let folder = host.job_folder(&named.attachment)?.join(plain_name(&named.folder)?);
            coord_checkpoint::Receipt::of_folder(&folder).map(|receipt| receipt.to_json())
        };
        let json = tokio::task::spawn_blocking(read).await.map_err(refusal)?.map_err(refusal)?;
        Ok(Response::new(Receipt { json }))
    }

    async fn get_extents(
        &self,
        request: Request<FileExtents>,
    ) -> tonic::Result<Response<Self::GetExtentsStream>> {
        let FileExtents { file, extents } = request.into_inner();
        let (_, path) = self.0.locate(&file.unwrap_or_default()).map_err(refusal)?;
        Ok(Response::new(stream_extents(path, extents)))
    }

    async fn copy_out(
        &self,
        request: Request<CopyOut>,
    ) -> tonic::Result<Response<Self::CopyOutStream>> {
        let CopyOut { attachment, grant, files } = request.into_inner();
        let granted = self.read_grant(&attachment, &grant).await.map_err(refusal)?;
        let draft = grant::from_wire(&granted.draft);
        if !draft.is_absolute() {
            return Err(refusal("the grant names no draft"));
        }
        let (host, (progress, stream)) = (self.0.clone(), mpsc::channel(2));
        let copy = move || {
            let report = |copied: Copied| {
                metrics::note(|it| it.direct.checkpoints += copied.bytes);
                progress.blocking_send(Ok(copied)).context("the coordinator has gone")
            };
            let copied = files.into_iter().try_for_each(|FileExtents { file, extents }| {
                let file = file.unwrap_or_default();
                let (_, source) = host.locate(&file)?;
                copy_out::copy_out(&source, &extents, &draft.join(&file.name), &report)
            });
            copied.or_else(|error| progress.blocking_send(Err(refusal(error))))
        };
        std::thread::Builder::new().spawn(copy).map_err(refusal)?;
        Ok(Response::new(stream.into()))
    }

    async fn link_in(&self, request: Request<LinkIn>) -> tonic::Result<Response<Empty>> {
        self.make_links(request.into_inner()).await.map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }
}
