//! The gRPC calls.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coord_job::Inventory;
use coord_proto::PROTOCOL_VERSION;
use coord_proto::wire::worker_server::Worker;
use coord_proto::wire::{
    Description, Dismissal, Empty, FileChunk, FromWorker, JobFile, JobId, Open, ToWorker,
    file_chunk, to_worker,
};
use coord_transport::files::{self, plain_name};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use crate::cache::{BlockCache, is_lack_of_room};
use crate::custodian::Call;
use crate::devices::Devices;
use crate::job::{Replies, store};
use crate::state::StateFolder;
use crate::{Offer, Settings};

/// The end of a coordinator that was just killed takes a moment to be seen.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
/// For ranks that are already saving and exiting. It is less than the coordinator waits.
const WIND_DOWN_PATIENCE: Duration = Duration::from_secs(40);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// What the calls and the job share.
pub struct Host {
    pub state: Arc<StateFolder>,
    cache: Mutex<BlockCache>,
    pub worker_id: String,
    pub offer: Offer,
    tasks: Vec<String>,
    /// As last described: the only GPUs that a process may be given.
    devices: Mutex<Devices>,
    /// The secret of the attached coordinator, and its job's id.
    attachment: Mutex<Option<(String, String)>>,
    /// A program's folders. They go with the attachment, so that their disk can be unmounted.
    #[cfg(unix)]
    pub places: Mutex<Option<Arc<crate::programs::Places>>>,
}

impl Host {
    pub fn new(settings: Settings, state: Arc<StateFolder>, cache: BlockCache) -> Self {
        Self {
            state,
            cache: Mutex::new(cache),
            worker_id: uuid::Uuid::new_v4().to_string(),
            offer: settings.offer,
            tasks: settings.tasks,
            devices: Mutex::default(),
            attachment: Mutex::default(),
            #[cfg(unix)]
            places: Mutex::default(),
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, BlockCache> {
        self.cache.lock().unwrap()
    }

    pub fn check_gpus(&self, uuids: &[String]) -> Result<()> {
        let offered = &self.devices.lock().unwrap().gpus;
        match uuids.iter().find(|&uuid| !offered.iter().any(|gpu| gpu.uuid == *uuid)) {
            Some(foreign) => bail!("{foreign} is not among the GPUs that this worker offers"),
            None => Ok(()),
        }
    }

    /// NVIDIA's libraries, as they were found when the GPUs were last described.
    pub fn gpu_libraries(&self) -> Result<Vec<PathBuf>> {
        self.devices.lock().unwrap().libraries()
    }

    pub fn set_attachment(&self, attachment: Option<(String, String)>) {
        *self.attachment.lock().unwrap() = attachment;
        #[cfg(unix)]
        self.places.lock().unwrap().take();
    }

    /// The id of the job that is attached under this secret.
    pub fn job_id(&self, attachment: &str) -> Result<String> {
        let attached = self.attachment.lock().unwrap().clone();
        let (_, job) = attached
            .filter(|(secret, _)| secret == attachment)
            .context("that job is not attached to this worker")?;
        Ok(job)
    }

    pub fn job_folder(&self, attachment: &str) -> Result<PathBuf> {
        self.state.job(&self.job_id(attachment)?)
    }

    /// The folder and the path of a file.
    fn locate(&self, file: &JobFile) -> Result<(PathBuf, PathBuf)> {
        let folder = self.job_folder(&file.attachment)?.join(plain_name(&file.folder)?);
        let path = folder.join(plain_name(&file.name)?);
        Ok((folder, path))
    }
}

pub struct Service {
    host: Arc<Host>,
    calls: mpsc::Sender<Call>,
    streams: AtomicU64,
}

impl Service {
    pub fn new(host: Arc<Host>, calls: mpsc::Sender<Call>) -> Self {
        Self { host, calls, streams: AtomicU64::new(1) }
    }

    async fn seek_admission(&self, open: Open, stream: u64, replies: Replies) -> tonic::Result<()> {
        let started = Instant::now();
        loop {
            let (answer, answered) = oneshot::channel();
            let call =
                Call::Attach { open: open.clone(), stream, replies: replies.clone(), answer };
            self.calls.send(call).await.map_err(refusal)?;
            let Err(denial) = answered.await.map_err(refusal)? else { return Ok(()) };
            if started.elapsed() > if denial.will_pass { WIND_DOWN_PATIENCE } else { BUSY_PATIENCE }
            {
                return Err(refusal(denial.reason));
            }
            tokio::time::sleep(ASK_AGAIN_AFTER).await;
        }
    }
}

async fn forward(
    mut requests: Streaming<ToWorker>,
    stream: u64,
    calls: &mpsc::Sender<Call>,
) -> String {
    loop {
        match requests.message().await {
            Ok(Some(request)) => _ = calls.send(Call::Request { stream, request }).await,
            Ok(None) => return "it hung up".into(),
            Err(status) => return coord_transport::root_cause(&status),
        }
    }
}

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

#[tonic::async_trait]
impl Worker for Service {
    type AttachStream = UnboundedReceiverStream<tonic::Result<FromWorker>>;
    type GetFileStream = ReceiverStream<tonic::Result<FileChunk>>;

    async fn describe(&self, request: Request<Empty>) -> tonic::Result<Response<Description>> {
        let host = &self.host;
        let (devices, cpu_slots) = host.offer.resolve().await.map_err(refusal)?;
        let gpus = devices.gpus.clone();
        *host.devices.lock().unwrap() = devices;
        crate::metrics::note(|it| it.gpus.clone_from(&gpus));
        let ip = |end: Option<SocketAddr>| {
            end.map(|end| end.ip().to_canonical())
                .ok_or_else(|| refusal("the connection has no address"))
        };
        let inventory = Inventory {
            worker_id: host.worker_id.clone(),
            machine: coord_os::user::host_name(),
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
        let (replies, replied) = mpsc::unbounded_channel();
        let stream = self.streams.fetch_add(1, Ordering::Relaxed);
        let (admitted, admission) = oneshot::channel::<()>();
        let calls = self.calls.clone();
        // It reports the stream's end even if this call is cancelled just as it is admitted.
        tokio::spawn(async move {
            let why = match admission.await {
                Ok(()) => forward(requests, stream, &calls).await,
                Err(_) => "it hung up".into(),
            };
            let _ = calls.send(Call::StreamEnded { stream, why }).await;
        });
        self.seek_admission(open, stream, replies).await?;
        let _ = admitted.send(());
        Ok(Response::new(replied.into()))
    }

    async fn dismiss(&self, request: Request<JobId>) -> tonic::Result<Response<Dismissal>> {
        let (job, (done, ended)) = (request.into_inner().id, oneshot::channel());
        plain_name(&job).map_err(refusal)?;
        self.calls.send(Call::Dismiss { job: job.clone(), done }).await.map_err(refusal)?;
        let error = ended.await.unwrap_or(Ok(None)).map_err(refusal)?;
        let folder = self.host.state.jobs().map_err(refusal)?.join(job);
        let saved_step = store::checkpoints_in(&folder).last().map(|version| version.step);
        Ok(Response::new(Dismissal { saved_step, error }))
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
        let (folder, path) = self.host.locate(&file).map_err(refusal)?;
        folder.parent().into_iter().for_each(|job| store::remove_incoming(job, &file.folder));
        let _ = tokio::fs::create_dir(&folder).await;
        // Without this file the rest is of no use, and a full disk needs the room.
        let discard = |error: &anyhow::Error| {
            let _ = std::fs::remove_dir_all(&folder);
            if error.downcast_ref().is_some_and(is_lack_of_room) {
                self.host.cache().give_up();
            }
        };
        let chunks = chunks.map(|chunk| {
            if let Ok(FileChunk { part: Some(file_chunk::Part::Data(data)) }) = &chunk {
                self.host.cache().make_way(data.len() as u64);
            }
            chunk
        });
        files::receive(chunks, &path).await.inspect_err(discard).map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }

    async fn get_file(
        &self,
        request: Request<JobFile>,
    ) -> tonic::Result<Response<Self::GetFileStream>> {
        let (_, path) = self.host.locate(request.get_ref()).map_err(refusal)?;
        Ok(Response::new(stream_file(path)))
    }
}
