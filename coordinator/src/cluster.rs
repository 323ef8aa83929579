//! The connections to a job's workers.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use coord_job::Inventory;
use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::{
    Empty, FileChunk, FromWorker, JobFile, Open, ToWorker, file_chunk, to_worker,
};
use coord_proto::{MAX_MESSAGE_BYTES, PROTOCOL_VERSION};
use coord_transport::{Keys, files, root_cause};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::hosts::Host;
use crate::placement::{self, Member, Wishes};

/// Longer than a worker waits for its GPU driver, so that its own account arrives first.
const ANSWER_DEADLINE: Duration = Duration::from_secs(45);
/// A script may start a worker and launch in the same breath.
const START_GRACE: Duration = Duration::from_secs(1);
const REDIAL_INTERVAL: Duration = Duration::from_millis(50);
const SAME_RELEASE: &str = "Install the same release of coord on every host";

/// Workers that are held for one job, and the ranks that they are to run.
pub struct Cluster {
    pub(crate) workers: Vec<Worker>,
    pub(crate) members: Vec<Member>,
}

pub(crate) struct Worker {
    pub host: Host,
    pub tasks: Vec<String>,
    pub files: RemoteFiles,
    /// Dropping this lets the worker go.
    pub requests: mpsc::UnboundedSender<ToWorker>,
    pub replies: Streaming<FromWorker>,
}

impl Cluster {
    /// `owner` is what a worker tells other coordinators while this job holds it.
    pub async fn attach(
        hosts: Vec<Host>,
        keys: &Keys,
        wishes: Wishes,
        owner: &str,
    ) -> Result<Self> {
        let described =
            on_every_host(hosts.iter().map(|host| (host, describe(host, keys)))).await?;
        let offers: Vec<_> =
            hosts.iter().zip(&described).map(|(host, (_, inventory))| (host, inventory)).collect();
        let members = placement::place(&offers, wishes)?;
        let holds = hosts
            .iter()
            .zip(described)
            .map(|(host, (client, inventory))| (host, hold(host, client, inventory, owner)));
        Ok(Self { workers: on_every_host(holds).await?, members })
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }
}

/// Makes the calls at once, and reports every host that fails, so that all can be mended in one go.
async fn on_every_host<T>(
    calls: impl Iterator<Item = (&Host, impl Future<Output = Result<T>>)>,
) -> Result<Vec<T>> {
    let results = join_all(calls.map(|(host, call)| async move {
        let result = tokio::time::timeout(ANSWER_DEADLINE, call).await;
        let late = |_| {
            anyhow!(
                "the worker does not answer within {ANSWER_DEADLINE:?}. Restart coord-worker there"
            )
        };
        result.map_err(late).flatten().map_err(|error| format!("{host}: {error:#}"))
    }))
    .await;
    let failures: Vec<_> =
        results.iter().filter_map(|result| result.as_ref().err().cloned()).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(results.into_iter().flatten().collect())
}

async fn describe(host: &Host, keys: &Keys) -> Result<(WorkerClient<Channel>, Inventory)> {
    let channel = coord_transport::connect(&host.address(), keys)?;
    let mut client = WorkerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let started = Instant::now();
    let description = loop {
        match client.describe(Empty {}).await {
            Ok(description) => break description.into_inner(),
            Err(status)
                if coord_transport::is_unconnected(&status) && started.elapsed() < START_GRACE =>
            {
                tokio::time::sleep(REDIAL_INTERVAL).await;
            }
            Err(status) => return Err(explain(&status, host, keys)),
        }
    };
    ensure!(
        description.protocol == PROTOCOL_VERSION,
        "the worker (release {}) speaks protocol version {}, and this program speaks {PROTOCOL_VERSION}. {SAME_RELEASE}",
        description.release,
        description.protocol,
    );
    Ok((client, description.try_into()?))
}

fn explain(status: &Status, host: &Host, keys: &Keys) -> anyhow::Error {
    let cause = root_cause(status);
    match status.code() {
        Code::FailedPrecondition => anyhow!(cause),
        Code::Unimplemented => {
            anyhow!("the server speaks another protocol version. {SAME_RELEASE}")
        }
        _ if coord_transport::is_key_mismatch(status) => anyhow!(
            "the worker has the wrong key: it does not go with {} ({cause}). Run `coord keys DIR` \
             once, then give DIR/worker to every coord-worker and DIR to coord launch, with --keys",
            keys.folder.display()
        ),
        _ if !coord_transport::is_unconnected(status) => anyhow!(
            "the worker hung up ({cause}), as it does on the wrong key. Check that {} is the \
             coordinator part of the keys that the worker has",
            keys.folder.display()
        ),
        _ => anyhow!(
            "the host does not answer on port {} ({cause}). Check its name, that coord-worker runs \
             there and that no firewall blocks the port",
            host.port
        ),
    }
}

async fn hold(
    host: &Host,
    mut client: WorkerClient<Channel>,
    inventory: Inventory,
    owner: &str,
) -> Result<Worker> {
    let attachment = uuid::Uuid::new_v4().to_string();
    let (requests, queued) = mpsc::unbounded_channel();
    let open =
        Open { protocol: PROTOCOL_VERSION, attachment: attachment.clone(), owner: owner.into() };
    requests.send(ToWorker { message: Some(to_worker::Message::Open(open)) })?;
    let replies = client
        .attach(UnboundedReceiverStream::new(queued))
        .await
        .map_err(call_failed)?
        .into_inner();
    let files = RemoteFiles { client, attachment };
    Ok(Worker { host: host.clone(), tasks: inventory.tasks, files, requests, replies })
}

fn call_failed(status: Status) -> anyhow::Error {
    anyhow!(root_cause(&status))
}

/// The job's folder on one worker.
#[derive(Clone)]
pub(crate) struct RemoteFiles {
    client: WorkerClient<Channel>,
    attachment: String,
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
        let sending = async move { files::send(path, &chunks, |chunk| chunk).await };
        let (sent, stored) =
            tokio::join!(sending, self.client.put_file(ReceiverStream::new(queued)));
        sent.and(stored.map(drop).map_err(call_failed))
    }

    /// Copies a file into the local folder `into`, and syncs it.
    pub async fn get(&mut self, folder: &str, name: &str, into: &Path) -> Result<()> {
        let path = into.join(files::plain_name(name)?);
        let chunks =
            self.client.get_file(self.file(folder, name)).await.map_err(call_failed)?.into_inner();
        let file = files::receive(chunks, &path).await?;
        file.sync_all().await.with_context(|| format!("cannot write {}", path.display()))
    }
}
