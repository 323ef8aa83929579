//! The gRPC calls by which a job's state leaves this host, and those that spare it the way through
//! the coordinator.

mod copy_out;
mod link_in;
mod read;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::transfers_server::{Transfers, TransfersServer};
use coord_proto::wire::{
    Copied, CopyOut, Download, Empty, FileChunk, FileExtents, Grant, JobFolder, LinkIn, ReadBlock,
    Receipt,
};
use coord_transport::files::plain_name;
use coord_transport::grant;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use crate::host::Host;
use crate::replies::{refusal, stream_extents};
use crate::supervisor::Call;
use crate::{metrics, store};

pub struct TransferService {
    host: Arc<Host>,
    calls: mpsc::Sender<Call>,
}

pub fn server(host: Arc<Host>, calls: mpsc::Sender<Call>) -> TransfersServer<TransferService> {
    TransfersServer::new(TransferService { host, calls })
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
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
        ensure!(!self.host.is_stream_only, "this worker has --stream_only");
        self.host.attached(attachment, |_| ())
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
        let job = self.host.job_folder(&folder.attachment)?;
        store::remove_incoming(&job, "");
        link_in::link_in(files, &job.join(plain_name(&folder.folder)?))?;
        metrics::note(|it| it.direct.weights += bytes);
        Ok(())
    }

    async fn take_block(&self, request: ReadBlock) -> Result<()> {
        self.check_direct(&request.attachment)?;
        let (attachment, key) = (request.attachment.clone(), request.key.unwrap_or_default());
        let records = on_own_thread(move || read::block(request)).await?;
        metrics::note(|it| it.direct.blocks += records.len() as u64);
        self.calls
            .send(Call::Block { attachment, key, records })
            .await
            .ok()
            .context("the worker is stopping")
    }

    async fn take_stretch(&self, request: Download) -> Result<()> {
        let file = request.file.clone().unwrap_or_default();
        self.check_direct(&file.attachment)?;
        let (_, path) = self.host.locate(&file)?;
        self.host.cache().make_space(request.extent.unwrap_or_default().bytes);
        let bytes = on_own_thread(move || read::stretch(&request, &path)).await?;
        metrics::note(|it| it.direct.weights += bytes);
        Ok(())
    }
}

#[tonic::async_trait]
impl Transfers for TransferService {
    type GetExtentsStream = BoxStream<'static, tonic::Result<FileChunk>>;
    type CopyOutStream = ReceiverStream<tonic::Result<Copied>>;

    async fn get_receipt(&self, request: Request<JobFolder>) -> tonic::Result<Response<Receipt>> {
        let (host, named) = (self.host.clone(), request.into_inner());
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
        let (_, path) = self.host.locate(&file.unwrap_or_default()).map_err(refusal)?;
        let host = self.host.clone();
        let note = move |_: &_| host.has_sent_more.store(true, Ordering::Relaxed);
        Ok(Response::new(stream_extents(path, extents).inspect(note).boxed()))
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
        let (host, (progress, stream)) = (self.host.clone(), mpsc::channel(2));
        let copy = move || {
            let report = |copied: Copied| {
                host.has_sent_more.store(true, Ordering::Relaxed);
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

    async fn read_block(&self, request: Request<ReadBlock>) -> tonic::Result<Response<Empty>> {
        self.take_block(request.into_inner()).await.map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }

    async fn download(&self, request: Request<Download>) -> tonic::Result<Response<Empty>> {
        self.take_stretch(request.into_inner()).await.map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }
}
