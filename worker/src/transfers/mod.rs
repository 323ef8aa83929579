//! The gRPC calls by which a job's state leaves this host.

use std::sync::Arc;

use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::transfers_server::{Transfers, TransfersServer};
use coord_proto::wire::{FileChunk, FileExtents, JobFolder, Receipt};
use coord_transport::files::plain_name;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use crate::host::Host;
use crate::replies::{refusal, stream_extents};

pub struct TransferService(Arc<Host>);

pub fn server(host: Arc<Host>) -> TransfersServer<TransferService> {
    TransfersServer::new(TransferService(host)).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

#[tonic::async_trait]
impl Transfers for TransferService {
    type GetExtentsStream = ReceiverStream<tonic::Result<FileChunk>>;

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
}
