//! What the gRPC services share.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use coord_proto::wire::{Extent, FileChunk, FromWorker, from_worker};
use coord_transport::files;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// Unbounded, so that this side never waits for a coordinator that is waiting for it. What the
/// ranks say is small, and a coordinator that stays silent is dropped.
#[derive(Clone)]
pub struct Replies(pub mpsc::UnboundedSender<tonic::Result<FromWorker>>);

impl Replies {
    /// A coordinator that is gone is noticed where its requests are read.
    pub fn send(&self, slot: u32, message: from_worker::Message) {
        let _ = self.0.send(Ok(FromWorker { slot, message: Some(message) }));
    }
}

/// The address of one end of a connection.
pub fn ip(end: Option<SocketAddr>) -> tonic::Result<IpAddr> {
    end.map(|end| end.ip().to_canonical()).ok_or_else(|| refusal("the connection has no address"))
}

pub fn stream_extents(
    path: PathBuf,
    extents: Vec<Extent>,
) -> ReceiverStream<tonic::Result<FileChunk>> {
    let (chunks, stream) = mpsc::channel(2);
    tokio::spawn(async move {
        if let Err(error) = files::send_extents(&path, &extents, &chunks, Ok).await {
            let _ = chunks.send(Err(refusal(error))).await;
        }
    });
    stream.into()
}

/// The coordinator shows messages under this code as they are.
pub fn refusal(error: impl std::fmt::Display) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}
