//! The forms in which the gRPC services answer.

use std::path::PathBuf;

use coord_proto::wire::{FileChunk, FromWorker};
use coord_transport::files;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// Unbounded, so that this side never waits for a coordinator that is waiting for it. What the
/// ranks say is small, and a coordinator that stays silent is dropped.
pub type Replies = mpsc::UnboundedSender<tonic::Result<FromWorker>>;

pub fn stream_file(path: PathBuf) -> ReceiverStream<tonic::Result<FileChunk>> {
    let (chunks, stream) = mpsc::channel(2);
    tokio::spawn(async move {
        if let Err(error) = files::send(&path, &chunks, Ok).await {
            let _ = chunks.send(Err(refusal(error))).await;
        }
    });
    stream.into()
}

/// The coordinator shows messages under this code as they are.
pub fn refusal(error: impl std::fmt::Display) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}
