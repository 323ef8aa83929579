//! The gRPC calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use coord_os::files::cannot_write;
use coord_proto::PROTOCOL_VERSION;
use coord_proto::wire::worker_server::Worker;
use coord_proto::wire::{
    Description, Dismissal, Empty, FileChunk, FromWorker, JobId, Open, ToWorker, file_chunk,
    to_worker,
};
use coord_transport::files::{self, plain_name};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Streaming};

use crate::cache::is_disk_full;
use crate::host::Host;
use crate::replies::{Replies, ip, refusal};
use crate::store;
use crate::supervisor::Call;

/// The end of a coordinator that was just killed takes a moment to be seen.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
/// For ranks that are already saving and exiting. It is less than the coordinator waits.
const WIND_DOWN_PATIENCE: Duration = Duration::from_secs(40);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);

pub struct WorkerService {
    host: Arc<Host>,
    calls: mpsc::Sender<Call>,
    streams: AtomicU64,
}

impl WorkerService {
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
            let patience = if denial.will_pass { WIND_DOWN_PATIENCE } else { BUSY_PATIENCE };
            if started.elapsed() > patience {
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

#[tonic::async_trait]
impl Worker for WorkerService {
    type AttachStream = UnboundedReceiverStream<tonic::Result<FromWorker>>;

    async fn describe(&self, request: Request<Empty>) -> tonic::Result<Response<Description>> {
        let host = &self.host;
        let devices = host.offer.devices().await.map_err(refusal)?;
        let (gpus, uses_nccl) = (devices.gpus.clone(), devices.use_nccl());
        host.set_devices(devices);
        crate::metrics::note(|it| it.gpus.clone_from(&gpus));
        Ok(Response::new(Description {
            protocol: PROTOCOL_VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            worker_id: host.worker_id.clone(),
            machine: coord_os::user::host_name(),
            processors: std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
            cpu_slots: host.offer.cpu_slots(gpus.is_empty()),
            gpus: gpus.into_iter().map(Into::into).collect(),
            uses_nccl,
            tasks: host.tasks.clone(),
            memory_bytes: coord_os::memory::limit().unwrap_or(0),
            worker_address: ip(request.local_addr())?.to_string(),
            coordinator_address: ip(request.remote_addr())?.to_string(),
        }))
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
        self.seek_admission(open, stream, Replies(replies)).await?;
        let _ = admitted.send(());
        Ok(Response::new(replied.into()))
    }

    async fn dismiss(&self, request: Request<JobId>) -> tonic::Result<Response<Dismissal>> {
        let job = request.into_inner().id;
        let (done, ended) = oneshot::channel();
        plain_name(&job).map_err(refusal)?;
        self.calls.send(Call::Dismiss { job: job.clone(), done }).await.map_err(refusal)?;
        let error = ended.await.unwrap_or(Ok(None)).map_err(refusal)?;
        let folder = self.host.state.jobs().map_err(refusal)?.join(job);
        let saved_step = store::checkpoints_in(&folder).last().map(|it| it.version.step);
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
        store::remove_incoming(coord_os::files::parent_of(&folder), &file.folder);
        let _ = tokio::fs::create_dir(&folder).await;
        // Without this file the rest is of no use, and a full disk needs the space.
        let discard = |error: &anyhow::Error| {
            let _ = std::fs::remove_dir_all(&folder);
            if error.downcast_ref().is_some_and(is_disk_full) {
                self.host.cache().give_up();
            }
        };
        let chunks = chunks.map(|chunk| {
            if let Ok(FileChunk { part: Some(file_chunk::Part::Data(data)) }) = &chunk {
                self.host.cache().make_space(data.len() as u64);
            }
            chunk
        });
        // The name may be that of a link to the user's own file, which must not be written through.
        let _ = std::fs::remove_file(&path);
        let receive = async {
            let file = std::fs::File::create_new(&path).with_context(|| cannot_write(&path))?;
            files::receive_extents(chunks, file.into(), &path, &[files::WHOLE]).await
        };
        receive.await.inspect_err(discard).map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }
}
