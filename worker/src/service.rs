//! The gRPC calls.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_job::{Gpu, Inventory};
use coord_proto::PROTOCOL_VERSION;
use coord_proto::wire::worker_server::Worker;
use coord_proto::wire::{
    Description, Empty, FileChunk, FromWorker, JobFile, Open, ToWorker, file_chunk, to_worker,
};
use coord_transport::files::{self, plain_name};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use crate::attachment::Attachment;
use crate::cache::BlockCache;
use crate::state::StateFolder;
use crate::{Offer, Settings};

/// A job whose coordinator was just killed needs a moment to end its ranks.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);

/// What the calls and the attachment share.
pub struct Host {
    pub state: StateFolder,
    pub shutdown: watch::Sender<bool>,
    worker_id: String,
    offer: Offer,
    tasks: Vec<String>,
    /// As last described: the only GPUs that a process may be given.
    gpus: Mutex<Vec<Gpu>>,
    holder: Mutex<Option<Open>>,
}

impl Host {
    pub fn offers_gpu(&self, uuid: &str) -> bool {
        self.gpus.lock().unwrap().iter().any(|gpu| gpu.uuid == uuid)
    }

    pub fn set_holder(&self, holder: Option<Open>) {
        *self.holder.lock().unwrap() = holder;
    }

    fn holder(&self) -> Option<Open> {
        self.holder.lock().unwrap().clone()
    }

    fn path_of(&self, file: &JobFile) -> Result<PathBuf> {
        let is_attached = self.holder().is_some_and(|holder| holder.attachment == file.attachment);
        ensure!(is_attached, "that job is not attached to this worker");
        Ok(self.state.job().join(plain_name(&file.folder)?).join(plain_name(&file.name)?))
    }
}

#[derive(Clone)]
pub struct Service {
    host: Arc<Host>,
    cache: Arc<tokio::sync::Mutex<BlockCache>>,
}

impl Service {
    pub fn new(settings: Settings, state: StateFolder) -> Result<Self> {
        let cache = BlockCache::open(state.cache(), settings.cache_bytes)?;
        let host = Host {
            state,

            shutdown: watch::Sender::new(false),
            worker_id: uuid::Uuid::new_v4().to_string(),
            offer: settings.offer,
            tasks: settings.tasks,
            gpus: Mutex::default(),
            holder: Mutex::default(),
        };
        Ok(Self { host: Arc::new(host), cache: Arc::new(cache.into()) })
    }

    /// Returns once no job is attached.
    pub async fn shut_down(&self) {
        self.host.shutdown.send_replace(true);
        drop(self.cache.lock().await);
    }
}

/// The coordinator shows messages under this code as they are.
fn refusal(error: impl std::fmt::Display) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

#[tonic::async_trait]
impl Worker for Service {
    type AttachStream = UnboundedReceiverStream<tonic::Result<FromWorker>>;
    type GetFileStream = ReceiverStream<tonic::Result<FileChunk>>;

    async fn describe(&self, request: Request<Empty>) -> tonic::Result<Response<Description>> {
        let host = &self.host;
        let (gpus, cpu_slots) = host.offer.resolve().await.map_err(refusal)?;
        host.gpus.lock().unwrap().clone_from(&gpus);
        let ip = |end: Option<SocketAddr>| {
            end.map(|end| end.ip().to_canonical())
                .ok_or_else(|| refusal("the connection has no address"))
        };
        let inventory = Inventory {
            worker_id: host.worker_id.clone(),
            machine: sysinfo::System::host_name().unwrap_or_default(),
            processors: std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
            gpus,
            cpu_slots,
            tasks: host.tasks.clone(),
            worker_address: ip(request.local_addr())?,
            coordinator_address: ip(request.remote_addr())?,
        };
        Ok(Response::new(inventory.into()))
    }

    async fn attach(
        &self,
        request: Request<Streaming<ToWorker>>,
    ) -> tonic::Result<Response<Self::AttachStream>> {
        let mut requests = request.into_inner();
        let open = match requests.message().await?.and_then(|first| first.message) {
            Some(to_worker::Message::Open(open)) if open.protocol == PROTOCOL_VERSION => open,
            _ => {
                return Err(refusal(format!(
                    "this worker speaks protocol version {PROTOCOL_VERSION}"
                )));
            }
        };
        let Ok(cache) = tokio::time::timeout(BUSY_PATIENCE, self.cache.clone().lock_owned()).await
        else {
            let owner = self.host.holder().map_or("another job".into(), |holder| holder.owner);
            return Err(refusal(format!(
                "the worker is busy with {owner}. Wait for that job, or end it with `coord stop`"
            )));
        };
        let (replies, stream) = mpsc::unbounded_channel();
        let attachment = Attachment::new(self.host.clone(), cache, replies).map_err(refusal)?;
        tracing::info!("attached to {}", open.owner);
        self.host.set_holder(Some(open));
        tokio::spawn(attachment.run(requests));
        Ok(Response::new(stream.into()))
    }

    async fn put_file(
        &self,
        request: Request<Streaming<FileChunk>>,
    ) -> tonic::Result<Response<Empty>> {
        let mut chunks = request.into_inner();
        let Some(FileChunk { part: Some(file_chunk::Part::File(file)) }) = chunks.message().await?
        else {
            return Err(refusal("a transfer must begin by naming its file"));
        };
        let path = self.host.path_of(&file).map_err(refusal)?;
        tokio::fs::create_dir_all(self.host.state.job().join(&file.folder))
            .await
            .map_err(refusal)?;
        files::receive(chunks, &path).await.map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }

    async fn get_file(
        &self,
        request: Request<JobFile>,
    ) -> tonic::Result<Response<Self::GetFileStream>> {
        let path = self.host.path_of(request.get_ref()).map_err(refusal)?;
        let (chunks, stream) = mpsc::channel(2);
        tokio::spawn(async move {
            if let Err(error) = files::send(&path, &chunks, Ok).await {
                let _ = chunks.send(Err(refusal(error))).await;
            }
        });
        Ok(Response::new(stream.into()))
    }
}
