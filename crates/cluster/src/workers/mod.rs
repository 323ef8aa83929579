//! A job's workers, wherever they come from: this machine, a hosts file, ssh, Slurm or DNS. From
//! here on they are all alike: addresses that speak the same protocol.

mod discovery;
pub mod job_worker;
mod managed;
mod over_ssh;
mod slurm;
mod source;
mod state_in_job;

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail};
use coord_folder::{Location, WORKER_FOLDER};
use coord_job::DeviceKind;
use coord_os::folder::OpenFolder;
use coord_transport::{Keys, Role};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::hosts::{self, Devices, Host};
use crate::placement::ResourceRequest;
use crate::pool::ClusterSpec;
use discovery::Discovery;
use job_worker::{Kind, WorkerSpec};
use managed::{Dismissal, Launcher, ManagedWorker};
use over_ssh::OverSsh;
pub use source::Source;
use state_in_job::StateInJob;

const STARTS_AT_ONCE: usize = 32;

/// What workers that are started for a job should be like.
pub struct WorkerOptions<'a> {
    pub keys: &'a Path,
    /// `None` takes the GPUs if there are any.
    pub device: Option<DeviceKind>,
    /// Whether those may be other makers' than NVIDIA's.
    pub takes_adapters: bool,
    /// How many devices to take of the local worker. `None` takes all.
    pub local_ranks: Option<u32>,
    /// What a host without GPUs offers, unless its line has `slots=`.
    pub cpu_slots: u32,
    /// The job's folder.
    pub folder: Location,
}

#[derive(Default)]
pub struct Workers {
    pub hosts: Vec<Host>,
    /// Lists them as they come and go. `None` if they end when this program does.
    hosts_file: Option<PathBuf>,
    keys_folder: PathBuf,
    device: Option<DeviceKind>,
    running: Running,
    over_ssh: Option<OverSsh>,
    discovery: JoinSet<()>,
}

/// The workers that this program keeps running.
#[derive(Default)]
struct Running {
    /// By address.
    dismissals: HashMap<String, Dismissal>,
    tasks: JoinSet<Result<()>>,
}

impl Workers {
    pub async fn start(source: Source, options: WorkerOptions<'_>) -> Result<Self> {
        let mut workers =
            Self { keys_folder: options.keys.into(), device: options.device, ..Self::default() };
        if matches!(source, Source::Local | Source::Slurm { .. } | Source::Ssh { .. }) {
            options.check_keys()?;
        }
        match source {
            Source::Listed { file, hosts } => {
                workers.hosts_file = Some(file);
                workers.hosts = hosts;
            }
            Source::Local => workers.start_all(vec![options.local()?]).await?,
            Source::Slurm { nodes } => {
                tracing::info!("starting workers with srun on {nodes}");
                let nodes = slurm::nodes(&nodes).await?.into_iter().enumerate();
                let planned = nodes.map(|(index, node)| options.on_node(index, node));
                workers.start_all(try_join_all(planned).await?).await?;
            }
            Source::Ssh { file, hosts, ssh } => {
                let over_ssh = OverSsh::new(ssh, file.clone(), &hosts, &options)?;
                let planned = try_join_all(hosts.iter().map(|host| over_ssh.worker(host))).await?;
                workers.hosts_file = Some(file);
                workers.over_ssh = Some(over_ssh);
                workers.start_all(planned).await?;
            }
            Source::Discovered { service, fewest } => {
                let discovery = Discovery::gather(service, fewest).await?;
                workers.hosts = hosts::read(&discovery.hosts_file)?;
                workers.hosts_file = Some(discovery.hosts_file.clone());
                workers.discovery.spawn(discovery.follow());
            }
        }
        Ok(workers)
    }

    /// `threads` is for each rank. `None` shares a machine's processors among its ranks.
    pub fn cluster_spec(&self, threads: Option<u32>) -> ClusterSpec {
        ClusterSpec {
            hosts: self.hosts.clone(),
            hosts_file: self.hosts_file.clone(),
            keys_folder: self.keys_folder.clone(),
            request: ResourceRequest { device: self.device, threads, ..ResourceRequest::default() },
        }
    }

    /// Whether a job can begin without a listed host is for its coordinator to say.
    async fn start_all(&mut self, planned: Vec<ManagedWorker>) -> Result<()> {
        self.hosts = planned.iter().map(|worker| worker.host.clone()).collect();
        let starts = futures_util::stream::iter(planned).enumerate();
        // With an async closure here, an incremental build can crash rustc 1.95.
        let starts =
            starts.map(|(index, mut worker)| async move { (index, worker.start().await, worker) });
        let mut starts = starts.buffer_unordered(STARTS_AT_ONCE);
        let mut failed = BTreeMap::new();
        while let Some((index, result, worker)) = starts.next().await {
            self.hosts[index].port = worker.host.port;
            match result {
                // At once, since it would take a long wait for the others as its launch's death.
                Ok(()) => self.running.keep(worker),
                Err(error) => _ = failed.insert(index, (worker.explain(error), worker)),
            }
        }
        let mut failures = vec![];
        for (error, worker) in failed.into_values() {
            failures.push(format!("{error:#}"));
            self.running.keep(worker);
        }
        if failures.len() == self.hosts.len() || self.hosts_file.is_none() && !failures.is_empty() {
            self.running.dismiss().await;
            bail!("{}", failures.join("\n"));
        }
        failures.iter().for_each(|failure| tracing::warn!("{failure}"));
        Ok(())
    }

    /// Keeps the workers running for as long as `job` takes, and then ends those that it started.
    pub async fn run_during<T>(mut self, job: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::select! {
            result = job => result,
            error = self.supervise() => Err(error),
        };
        self.discovery.shutdown().await;
        self.running.dismiss().await;
        result
    }

    async fn supervise(&mut self) -> anyhow::Error {
        loop {
            tokio::select! {
                Some(Ok(Err(error))) = self.running.tasks.join_next() => return error,
                Some(hosts) = async { Some(self.over_ssh.as_mut()?.change().await) } => {
                    let over_ssh = self.over_ssh.as_ref().expect("it has read the file");
                    over_ssh.adjust(&mut self.running, &hosts).await;
                }
                else => std::future::pending().await,
            }
        }
    }
}

impl Running {
    fn keep(&mut self, worker: ManagedWorker) {
        let (dismissal, dismissed) = oneshot::channel();
        self.dismissals.insert(worker.host.address(), dismissal);
        self.tasks.spawn(worker.keep_running(dismissed));
    }

    async fn dismiss(&mut self) {
        self.dismissals.drain().for_each(|(_, dismissal)| _ = dismissal.send(()));
        while self.tasks.join_next().await.is_some() {}
    }
}

impl WorkerOptions<'_> {
    fn check_keys(&self) -> Result<()> {
        if !self.keys.join("worker").is_dir() && Keys::load(self.keys, Role::Worker).is_err() {
            bail!(
                "--keys {} holds no worker key, which the workers that this job starts need. Name \
                 the whole folder that `coord keys DIR` made, or leave --keys out",
                self.keys.display()
            );
        }
        Ok(())
    }

    fn local(&self) -> Result<ManagedWorker> {
        let devices = self.local_ranks.map_or(Devices::All, Devices::First);
        let label = Some(coord_os::user::host_name());
        let host = Host { name: Ipv4Addr::LOCALHOST.to_string(), port: 0, devices, label };
        let launcher =
            Launcher::Child { state: StateInJob::new(self.folder.clone(), WORKER_FOLDER.into()) };
        let kind = Kind::Child { keys: Keys::load(self.keys, Role::Worker)? };
        Ok(ManagedWorker::new(host, launcher, self.spec((Ipv4Addr::LOCALHOST, 0).into(), kind)))
    }

    async fn on_node(&self, index: usize, node: slurm::Node) -> Result<ManagedWorker> {
        let name = node.address.clone();
        let label = Some(node.name.clone());
        let host = Host { name, port: 0, devices: Devices::All, label };
        let listen = crate::remote::listen_address(&host).await.context(node.name.clone())?;
        let name =
            if index == 0 { WORKER_FOLDER.into() } else { format!("{WORKER_FOLDER}-{index}") };
        let state = StateInJob::new(self.folder.clone(), name);
        let keys = absolute(self.keys)?;
        let keys_folder = OpenFolder::open(&keys)
            .with_context(|| format!("cannot open {}, which --keys names", self.keys.display()))?;
        let spec = self.spec(listen, Kind::Node { keys, is_restart: false });
        Ok(ManagedWorker::new(host, Launcher::Srun { node, state, keys_folder }, spec))
    }

    fn spec(&self, listen: std::net::SocketAddr, kind: Kind) -> WorkerSpec {
        let Self { device, takes_adapters, cpu_slots, .. } = *self;
        WorkerSpec { listen, device, takes_adapters, cpu_slots, kind }
    }
}
