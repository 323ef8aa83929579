//! Reaches one worker, and holds it for the job.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use coord_job::Inventory;
use coord_proto::wire::programs_client::ProgramsClient;
use coord_proto::wire::transfers_client::TransfersClient;
use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::{Dismissal, Empty, FromWorker, JobId, Open, ToWorker, to_worker};
use coord_proto::{MAX_MESSAGE_BYTES, PROTOCOL_VERSION};
use coord_transport::{Keys, Role, root_cause};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::files::{RemoteFiles, call_failed};
use crate::hosts::Host;
use crate::network::peer::Peer;

/// Longer than a worker waits for its GPU driver, so that its own account arrives first.
const ANSWER_DEADLINE: Duration = Duration::from_secs(45);
/// A script may start a worker and launch in the same breath.
pub const START_GRACE: Duration = Duration::from_secs(1);
pub const REDIAL_INTERVAL: Duration = Duration::from_millis(50);
const SAME_RELEASE: &str = "Install the same release of coord on every host";

pub struct Dialer {
    keys: Keys,
    job: String,
    /// What a worker tells other coordinators while this job holds it.
    owner: String,
    /// Lets this launch, and no other, replace a stream that a worker still believes in.
    launch: String,
    links_made: AtomicU64,
}

/// Why a worker was not reached.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Unanswered {
    message: String,
    /// Nothing listens on its port. No rank outlives its worker, so none runs there.
    pub is_gone: bool,
}

pub struct Described {
    channel: Channel,
    pub inventory: Inventory,
    /// `None` for a worker of a release that has no checks.
    pub peer: Option<Peer>,
}

impl Described {
    /// Its ranks are to use the route of `peer`.
    pub fn settle(&mut self, peer: Peer) {
        self.inventory.worker_address = peer.address();
        self.peer = Some(peer);
    }
}

/// The way to a worker that is held. Dropping it lets the worker go, and orphans its ranks.
pub struct Link {
    pub inventory: Inventory,
    pub files: RemoteFiles,
    peer: Option<Peer>,
    requests: mpsc::UnboundedSender<ToWorker>,
    _transfers: watch::Sender<()>,
}

impl Link {
    /// What keeps NCCL to the interface that was seen to work.
    pub fn nccl_variables(&self) -> HashMap<String, String> {
        self.peer.iter().flat_map(Peer::nccl_variables).collect()
    }

    /// Left to itself, Gloo takes the address of its host's name, which is often on loopback.
    pub fn gloo_variable(&self) -> Option<(String, String)> {
        let route = self.peer.as_ref()?.route.as_ref().filter(|it| !it.address.is_loopback())?;
        Some(("GLOO_SOCKET_IFNAME".into(), route.interface.clone()?))
    }

    /// A worker that is gone is noticed where its replies are read.
    pub fn send(&self, message: to_worker::Message) {
        let _ = self.requests.send(ToWorker { message: Some(message) });
    }
}

pub type Replies = Streaming<FromWorker>;

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_DEADLINE, call).await.map_err(|_| Unanswered {
        message: format!(
            "the worker does not answer within {ANSWER_DEADLINE:?}. Restart coord-worker there"
        ),
        is_gone: false,
    })?
}

fn client(channel: Channel) -> WorkerClient<Channel> {
    WorkerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

pub fn check_protocol(protocol: u32, release: &str) -> Result<()> {
    ensure!(
        protocol == PROTOCOL_VERSION,
        "the worker (release {release}) speaks protocol version {protocol}, and this program speaks {PROTOCOL_VERSION}. {SAME_RELEASE}",
    );
    Ok(())
}

impl Dialer {
    pub fn new(keys_folder: &Path, job: String, job_folder: &Path) -> Result<Self> {
        let place = std::path::absolute(job_folder)?;
        Ok(Self {
            keys: Keys::load(keys_folder, Role::Coordinator)?,
            job,
            owner: format!("the job in {} on {}", place.display(), coord_os::user::host_name()),
            launch: uuid::Uuid::new_v4().to_string(),
            links_made: AtomicU64::new(0),
        })
    }

    /// A port on which nothing listens is dialled again for as long as `grace`.
    pub async fn describe(&self, host: &Host, grace: Duration) -> Result<Described> {
        let channel = coord_transport::connect(&host.address(), &self.keys)?;
        let mut client = client(channel.clone());
        let started = Instant::now();
        let description = in_time(async {
            loop {
                match client.describe(Empty {}).await {
                    Ok(description) => return Ok(description.into_inner()),
                    Err(status)
                        if coord_transport::is_unconnected(&status)
                            && started.elapsed() < grace =>
                    {
                        tokio::time::sleep(REDIAL_INTERVAL).await;
                    }
                    Err(status) => return Err(explain(&status, host, &self.keys)),
                }
            }
        })
        .await?;
        check_protocol(description.protocol, &description.release)?;
        let inventory: Inventory = description.try_into()?;
        let mut peer =
            in_time(async { Ok(Peer::locate(host, channel.clone()).await.ok()) }).await?;
        peer.iter_mut().for_each(|peer| {
            peer.network.offers_gpus = inventory.device() == coord_job::DeviceKind::Cuda
        });
        Ok(Described { channel, inventory, peer })
    }

    /// `index` is the host's place in the pool.
    pub async fn attach(
        &self,
        index: usize,
        host: &Host,
        described: Described,
    ) -> Result<(Link, Replies)> {
        let Described { channel, inventory, peer } = described;
        let mut client = client(channel.clone());
        let attachment = format!("{}-{index}", self.launch);
        let (requests, queued) = mpsc::unbounded_channel();
        let open = Open {
            protocol: PROTOCOL_VERSION,
            attachment: attachment.clone(),
            owner: self.owner.clone(),
            job: self.job.clone(),
        };
        requests.send(ToWorker { message: Some(to_worker::Message::Open(open)) })?;
        let attaching = async {
            client.attach(UnboundedReceiverStream::new(queued)).await.map_err(call_failed)
        };
        let replies = in_time(attaching).await?.into_inner();
        let (transfers, link) = watch::channel(());
        // It connects only when it is first used.
        let programs = ProgramsClient::new(coord_transport::connect(&host.address(), &self.keys)?);
        let files = RemoteFiles {
            id: self.links_made.fetch_add(1, Ordering::Relaxed),
            name: host.to_string(),
            worker: client,
            transfers: TransfersClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES),
            programs: programs.max_decoding_message_size(MAX_MESSAGE_BYTES),
            attachment,
            link,
            is_stuck: Default::default(),
            unreadable: Default::default(),
            is_on_this_machine: inventory.coordinator_address.is_loopback(),
        };
        Ok((Link { inventory, files, peer, requests, _transfers: transfers }, replies))
    }
}

/// Has the job's orphans on a host save and exit. Returns once none is left.
pub async fn dismiss(host: &Host, keys: &Keys, job: &str) -> Result<Dismissal> {
    let mut client = client(coord_transport::connect(&host.address(), keys)?);
    match client.dismiss(JobId { id: job.into() }).await {
        Ok(dismissal) => Ok(dismissal.into_inner()),
        Err(status) if coord_transport::is_refused(&status) => Ok(Dismissal::default()),
        Err(status) => Err(explain(&status, host, keys)),
    }
}

pub fn explain(status: &Status, host: &Host, keys: &Keys) -> anyhow::Error {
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
        _ => {
            let message = match host.label {
                Some(_) => format!(
                    "the worker that this job started there does not answer ({cause}). Check that \
                     no firewall blocks connections to {}, on any TCP port",
                    host.name
                ),
                None => format!(
                    "the host does not answer on port {} ({cause}). Check its name, that \
                     coord-worker runs there and that no firewall blocks the port",
                    host.port
                ),
            };
            Unanswered { message, is_gone: coord_transport::is_refused(status) }.into()
        }
    }
}
