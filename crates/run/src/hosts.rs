//! The hosts that a run holds, and the ranks that each is to have.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_cluster::files::RemoteFiles;
use coord_cluster::placement::Member;
use coord_cluster::pool::{ClusterSpec, HostPool, PoolHost};
use coord_config::Ranks;
use coord_job::{Supervision, counted};
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{self, ToPrograms, to_programs};

use crate::clocks::HostClock;
use crate::plan::Plan;

pub type Pool = HostPool<HostState>;
pub type RunHost = PoolHost<HostState>;

/// What a run knows of a host, since its worker was last attached.
#[derive(Default)]
pub struct HostState {
    pub clock: HostClock,
    pub is_leaving: bool,
    /// It cannot take part in the start that is being prepared.
    pub is_unfit: bool,
}

/// One host's part in one start of the group.
#[derive(Clone)]
pub struct Node {
    /// Its index in the pool.
    pub host: usize,
    pub files: RemoteFiles,
    /// What the host calls itself.
    pub machine: String,
    pub ranks: Range<u32>,
    /// The place of its first rank, which has the address and the GPUs of all.
    pub place: Member,
    /// What keeps NCCL and Gloo to the interface that was seen to work.
    pub network_variables: Vec<(String, String)>,
}

impl Node {
    /// Whether its worker is still held as it was when the node was made.
    pub fn is_in(&self, pool: &Pool) -> bool {
        pool.hosts[self.host].link.as_ref().is_some_and(|link| link.files.id == self.files.id)
    }
}

/// Applies `--nnodes` and `--nproc_per_node` to the hosts that were found.
pub fn choose(spec: &mut ClusterSpec, plan: &mut Plan) -> Result<()> {
    let found = spec.hosts.len();
    let (fewest, most) = plan.options.host_counts.unwrap_or((found, found));
    ensure!(
        fewest <= found,
        "--nnodes asks for {fewest} hosts, but the run has only {found}. List them all in a file for --nodes: `coord run` is typed once, not on every host"
    );
    spec.hosts.truncate(most);
    spec.request.ranks_per_host = plan.options.ranks_per_host;
    spec.request.may_share_gpus = plan.is_local;
    plan.options.rules.min_hosts = fewest;
    Ok(())
}

/// Holds every host that answers, if those are enough. The others are dialled from then on.
pub async fn attach(spec: &ClusterSpec, plan: &Plan, job: String, folder: &Path) -> Result<Pool> {
    let can_spare = |_: &_, answers| answers >= plan.options.rules.min_hosts;
    let mut pool = Pool::attach(spec, job, folder, can_spare).await?;
    for index in 0..pool.hosts.len() {
        adopt(&mut pool.hosts[index], plan);
        pool.watch(index, plan.options.heartbeat_timeout, true);
    }
    let nodes = nodes(&pool, plan)?;
    let ranks = nodes.iter().map(|node| node.ranks.len()).sum();
    let place = &nodes[0].place;
    if plan.is_local && (1..ranks).contains(&place.visible_gpus.len()) {
        let gpus = counted(place.visible_gpus.len(), "GPU");
        tracing::warn!("{ranks} ranks share {gpus}, which NCCL does not allow");
    }
    if !plan.shards.is_empty() {
        let ranks =
            Ranks { count: ranks, device: place.device(), gpus: vec![], are_all_there: true };
        coord_data::check_shard_count(&plan.shards, &ranks, folder)?;
    }
    Ok(pool)
}

pub fn supervision(plan: &Plan) -> Supervision {
    let heartbeat_timeout = plan.options.heartbeat_timeout;
    Supervision { heartbeat_timeout, orphan_timeout: Duration::ZERO, checksum_interval: 1 }
}

/// For a worker that has just been attached.
pub fn adopt(host: &mut RunHost, plan: &Plan) {
    host.state = HostState::default();
    let supervision = Some(supervision(plan).into());
    host.send(Message::Adopt(wire::Adopt { supervision, ..wire::Adopt::default() }));
}

/// Whether it may be given ranks.
pub fn is_ready(host: &RunHost) -> bool {
    host.link.is_some() && !host.state.is_leaving && !host.state.is_unfit
}

pub fn is_leaving(host: &RunHost) -> bool {
    host.link.is_some() && host.state.is_leaving
}

/// For the next start.
pub fn nodes(pool: &Pool, plan: &Plan) -> Result<Vec<Node>> {
    let mut next = 0;
    let node = |members: &[Member]| {
        let place = members[0].clone();
        let link = pool.hosts[place.host].link.as_ref().expect("it is ready");
        let variables = link.nccl_variables().into_iter().chain(link.gloo_variable());
        let first = next;
        next += plan.options.ranks_per_host.unwrap_or(members.len() as u32);
        Node {
            host: place.host,
            files: link.files.clone(),
            machine: link.inventory.machine.clone(),
            ranks: first..next,
            place,
            network_variables: variables.collect(),
        }
    };
    Ok(pool.place(is_ready)?.chunk_by(|a, b| a.host == b.host).map(node).collect())
}

pub fn request(message: to_programs::Message) -> Message {
    Message::Programs(ToPrograms { message: Some(message) })
}

/// Each of these workers hangs up once it is free.
pub fn release(pool: &Pool, is_chosen: fn(&RunHost) -> bool) {
    let chosen = pool.hosts.iter().filter(|host| is_chosen(host));
    chosen.for_each(|host| host.send(Message::End(wire::End { discard: true })));
}

/// Leaves these hosts out of the next start, and takes any others back.
pub fn set_unfit(pool: &mut Pool, reasons: &[(usize, String)]) {
    for (index, host) in pool.hosts.iter_mut().enumerate() {
        let reason = reasons.iter().find(|(unfit, _)| *unfit == index);
        host.state.is_unfit = reason.is_some();
        reason.into_iter().for_each(|(_, reason)| host.absence.clone_from(reason));
    }
}

/// A line for each host that is not ready.
pub fn absences(pool: &Pool) -> Vec<String> {
    let absent = pool.hosts.iter().filter(|host| !is_ready(host));
    absent.map(|it| format!("{}: {}", it.host, it.absence)).collect()
}
