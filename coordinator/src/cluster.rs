//! The workers that a launch holds, from before its job is known.

use std::collections::BTreeMap;

use anyhow::Result;
use coord_cluster::hosts::Host;
use coord_cluster::placement::Member;
use coord_cluster::pool::{ClusterSpec, HostPool, PoolHost};
use coord_folder::{ClusterRecord, JobFolder};
use coord_job::Inventory;

pub struct Cluster {
    pub(crate) spec: ClusterSpec,
    pub(crate) record: ClusterRecord,
    pub(crate) pool: HostPool<HostState>,
    members: Vec<Member>,
}

/// What a launch knows of a host, beyond what its pool does.
#[derive(Default)]
pub(crate) struct HostState {
    pub listing: Listing,
    /// By slot.
    pub pids: BTreeMap<u32, u32>,
    /// It is known to have no process of the job.
    pub is_vacant: bool,
    /// The last warning about it, so that it is given once.
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Listing {
    #[default]
    Listed,
    /// It has been taken out of the hosts file.
    Removed,
    /// An earlier launch's, which is dialled only to hand over what it holds.
    Former,
}

impl Cluster {
    /// The launch goes on without a host that the job has lost, and that is still away.
    pub async fn attach(spec: ClusterSpec, folder: &JobFolder) -> Result<Self> {
        let record = folder.cluster_record(spec.hosts_file.is_none())?;
        let can_spare =
            |host: &Host, answers| answers > 0 && record.hosts.contains(&host.to_record());
        let pool = HostPool::attach(&spec, record.job.clone(), &folder.path(), can_spare).await?;
        for away in pool.hosts.iter().filter(|it| it.link.is_none()) {
            let PoolHost { host, absence, .. } = away;
            tracing::warn!("{host}: {absence}. The job goes on without it, until it answers");
        }
        let members = pool.hosts.iter().flat_map(|it| it.members.clone()).collect();
        Ok(Self { spec, record, pool, members })
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Each machine's name, its ranks, and its memory if that is known. It may have several workers.
    pub fn machines(&self) -> Vec<(&str, u64, Option<u64>)> {
        let mut machines = BTreeMap::new();
        for host in self.pool.hosts.iter().filter(|it| !it.members.is_empty()) {
            if let Some(Inventory { machine, memory_bytes, .. }) = &host.inventory {
                machines.entry(machine).or_insert((&machine[..], 0, *memory_bytes)).1 +=
                    host.members.len() as u64;
            }
        }
        machines.into_values().collect()
    }

    /// Whether every host has answered.
    pub fn is_whole(&self) -> bool {
        self.pool.hosts.iter().all(|it| it.link.is_some())
    }
}
