//! The hosts of one job as they come and go. The pool attaches to their workers, places ranks on
//! them, and reports what happens to them as events. What to do about those is its owner's choice.

mod checks;
pub(crate) mod dial;
mod monitor;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_folder::status::RankStatus;
use coord_job::{Gpu, GpuStats, Inventory};
use coord_proto::wire::GpuReadings;
use coord_proto::wire::to_worker::Message;
use dial::{Dialer, Replies, START_GRACE, Unanswered};
pub use dial::{Link, dismiss};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::files::RemoteFiles;
use crate::hosts::Host;
use crate::placement::{self, Member, ResourceRequest};
use checks::Checks;
pub use monitor::HostEvent;
use monitor::Monitor;

/// Where a job is to run.
pub struct ClusterSpec {
    pub hosts: Vec<Host>,
    /// The file that lists them as they come and go. `None` if they end when this program does.
    pub hosts_file: Option<PathBuf>,
    pub keys_folder: PathBuf,
    pub request: ResourceRequest,
}

/// `State` is whatever else the pool's owner keeps for each host.
pub struct HostPool<State> {
    /// A host keeps its index for as long as the pool lasts.
    pub hosts: Vec<PoolHost<State>>,
    /// Each with the index of its host.
    pub events: mpsc::UnboundedReceiver<(usize, HostEvent)>,
    reporter: mpsc::UnboundedSender<(usize, HostEvent)>,
    request: ResourceRequest,
    dialer: Arc<Dialer>,
    checks: Arc<Checks>,
}

pub struct PoolHost<State> {
    pub host: Host,
    /// `None` while its worker is not held.
    pub link: Option<Link>,
    /// Why it takes no part, for as long as it does not.
    pub absence: String,
    /// These two are from when its worker was last attached, and outlast the link.
    pub inventory: Option<Inventory>,
    pub members: Vec<Member>,
    pub state: State,
    /// By UUID.
    gpu_stats: HashMap<String, GpuStats>,
    /// What its worker has said before it is watched.
    replies: Option<Replies>,
    monitor: Option<JoinHandle<()>>,
}

impl<State: Default> HostPool<State> {
    /// Holds the workers for the job named `job`, if ranks can be placed on them. `can_spare` is
    /// asked about each host that does not answer, and is told how many do.
    pub async fn attach(
        spec: &ClusterSpec,
        job: String,
        job_folder: &Path,
        can_spare: impl Fn(&Host, usize) -> bool,
    ) -> Result<Self> {
        let (reporter, events) = mpsc::unbounded_channel();
        let dialer = Dialer::new(&spec.keys_folder, job, job_folder)?.into();
        let mut pool = Self {
            hosts: vec![],
            events,
            reporter,
            request: spec.request,
            dialer,
            checks: Arc::default(),
        };
        let results =
            join_all(spec.hosts.iter().map(|it| pool.dialer.describe(it, START_GRACE))).await;
        let answers = results.iter().flatten().count();
        let mut described = vec![];
        let mut failures = vec![];
        for (host, result) in spec.hosts.iter().zip(results) {
            let index = pool.add(host.clone());
            match result {
                Ok(worker) => described.push((index, worker)),
                Err(error) if error.is::<Unanswered>() && can_spare(host, answers) => {
                    pool.hosts[index].absence = format!("{error:#}");
                }
                Err(error) => failures.push(format!("{host}: {error:#}")),
            }
        }
        // Every host that fails is named, so that all can be mended in one go.
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        pool.checks.run(described.iter_mut().map(|(index, it)| (*index, it)).collect()).await;
        let members = pool.place_on(described.iter().map(|(index, it)| (*index, &it.inventory)))?;
        pool.request = members.first().map_or(pool.request, |it| pool.request.once_on(it.device()));

        let attach = async |(index, it)| pool.dialer.attach(index, &spec.hosts[index], it).await;
        let results = join_all(described.into_iter().map(attach)).await;
        // Placement gives every host a rank, so each result has a chunk.
        for (members, result) in members.chunk_by(|a, b| a.host == b.host).zip(results) {
            let entry = &mut pool.hosts[members[0].host];
            match result {
                Ok((link, replies)) => {
                    entry.set_link(link, members.into());
                    entry.replies = Some(replies);
                }
                Err(error) => failures.push(format!("{}: {error:#}", entry.host)),
            }
        }
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(pool)
    }

    /// Returns its index. It is dialled once it is watched.
    pub fn add(&mut self, host: Host) -> usize {
        self.hosts.push(PoolHost {
            host,
            link: None,
            absence: String::new(),
            inventory: None,
            members: vec![],
            state: State::default(),
            gpu_stats: HashMap::new(),
            replies: None,
            monitor: None,
        });
        self.hosts.len() - 1
    }

    /// From now on the host causes events, and is dialled whenever it is not held. Only one that
    /// `takes_ranks` has its network checked.
    pub fn watch(&mut self, index: usize, heartbeat_timeout: Duration, takes_ranks: bool) {
        self.checks.set_takes_ranks(index, takes_ranks);
        let entry = &mut self.hosts[index];
        if entry.monitor.is_none() {
            let monitor = Monitor {
                index,
                host: entry.host.clone(),
                dialer: self.dialer.clone(),
                checks: self.checks.clone(),
                heartbeat_timeout,
                events: self.reporter.clone(),
            };
            entry.monitor = Some(tokio::spawn(monitor.run(entry.replies.take())));
        }
    }

    /// Takes on a worker that has come since the start, if it suits the hosts that `is_in_job`.
    pub fn admit(
        &mut self,
        index: usize,
        link: Link,
        is_in_job: fn(&PoolHost<State>) -> bool,
    ) -> Result<()> {
        let others = self.offers(is_in_job).filter(|&(other, _)| other != index);
        let mut members = self.place_on(others.chain([(index, &link.inventory)]))?;
        members.retain(|member| member.host == index);
        self.hosts[index].set_link(link, members);
        Ok(())
    }

    /// Places ranks afresh, on the chosen hosts alone.
    pub fn place(&self, is_chosen: fn(&PoolHost<State>) -> bool) -> Result<Vec<Member>> {
        self.place_on(self.offers(is_chosen))
    }

    fn offers(
        &self,
        is_chosen: fn(&PoolHost<State>) -> bool,
    ) -> impl Iterator<Item = (usize, &Inventory)> {
        let chosen = self.hosts.iter().enumerate().filter(move |(_, it)| is_chosen(it));
        chosen.filter_map(|(index, it)| Some((index, it.inventory.as_ref()?)))
    }

    fn place_on<'a>(
        &self,
        offers: impl Iterator<Item = (usize, &'a Inventory)>,
    ) -> Result<Vec<Member>> {
        let (indices, offers): (Vec<_>, Vec<_>) =
            offers.map(|(index, it)| (index, (&self.hosts[index].host, it))).unzip();
        let mut members = placement::place(&offers, self.request)?;
        members.iter_mut().for_each(|member| member.host = indices[member.host]);
        Ok(members)
    }

    pub fn send_to_all(&self, message: &Message) {
        self.hosts.iter().for_each(|host| host.send(message.clone()));
    }
}

impl<State> PoolHost<State> {
    pub fn set_link(&mut self, link: Link, members: Vec<Member>) {
        self.inventory = Some(link.inventory.clone());
        self.members = members;
        self.link = Some(link);
        self.gpu_stats.clear();
    }

    pub fn note_gpus(&mut self, readings: GpuReadings) {
        self.gpu_stats = readings.gpus.into_iter().map(|(uuid, it)| (uuid, it.into())).collect();
    }

    /// The last that were read, while its worker is held.
    pub fn gpu_stats(&self, uuid: &str) -> Option<GpuStats> {
        self.link.as_ref().and(self.gpu_stats.get(uuid).cloned())
    }

    pub fn stop_watching(&mut self) {
        self.monitor.take().inspect(|monitor| monitor.abort());
    }

    /// A worker that is not held is sent nothing.
    pub fn send(&self, message: Message) {
        if let Some(link) = &self.link {
            link.send(message);
        }
    }

    pub fn files(&self) -> Option<RemoteFiles> {
        self.link.as_ref().map(|link| link.files.clone())
    }

    pub fn rank_status(&self, rank: u32, gpu: Option<&Gpu>) -> RankStatus {
        RankStatus {
            rank,
            host: self.host.to_string(),
            device: gpu.map_or("cpu".into(), |gpu| gpu.uuid.clone()),
            device_name: gpu.map(|gpu| gpu.name.clone()),
            ..RankStatus::default()
        }
    }
}

impl<State> Drop for PoolHost<State> {
    fn drop(&mut self) {
        self.stop_watching();
    }
}

/// Whether the coordinator's value of a variable is one of NCCL's, and meant for every rank.
pub fn is_shared_nccl_variable(name: &str) -> bool {
    // These two name one host or one communicator.
    name.starts_with("NCCL_") && !["NCCL_HOSTID", "NCCL_COMM_ID"].contains(&name)
}
