//! Chooses how the state is sharded, and refuses a model that the ranks cannot hold.

use anyhow::Result;
use coord_config::Ranks;
use coord_config::flags::ShardingFlags;
use coord_coordinator::Cluster;
use coord_job::{Algorithm, Job, MemberId, Precision, ZeroStage};
use coord_model::{Assembly, Layout};
use coord_trainer::Footprint;
use coord_trainer::memory::usable_on_card;
use coord_trainer::sharding::{Choice, RankMemory, Wish};

pub fn wish_of(flags: ShardingFlags) -> Wish {
    Wish { stage: flags.stage(), copies: flags.copies() }
}

/// The memory of a launch's ranks.
pub struct Memory {
    least: RankMemory,
    members: Vec<MemberId>,
    wish: Wish,
    /// Whether a host of the job is away, and may bring more ranks.
    can_grow: bool,
}

impl Memory {
    pub fn of(ranks: &Ranks, cluster: &Cluster, flags: ShardingFlags) -> Self {
        let least = match ranks.gpus.iter().min_by_key(|gpu| gpu.memory_bytes) {
            Some(gpu) => RankMemory {
                device: gpu.name.clone(),
                usable_bytes: usable_on_card(gpu.memory_bytes),
                // It stands for wgpu's too, which is of the same order. A rank plans with its own.
                scratch_bytes: Some(coord_cuda::planned_scratch_bytes),
            },
            None => {
                let machines = cluster.machines().into_iter();
                let known =
                    machines.filter_map(|(name, ranks, bytes)| Some((bytes? / ranks, name, ranks)));
                let (usable_bytes, name, ranks) = known.min().unwrap_or((u64::MAX, "", 1));
                let name = if name == coord_os::user::host_name() { "this machine" } else { name };
                let device = if ranks == 1 {
                    name.into()
                } else {
                    format!("each of the {ranks} ranks on {name}")
                };
                RankMemory { device, usable_bytes, scratch_bytes: None }
            }
        };
        let members = cluster.members().iter();
        let members =
            members.map(|it| MemberId { host: it.host as u32, slot: it.local_rank }).collect();
        Self { least, members, wish: wish_of(flags), can_grow: !ranks.are_all_there }
    }

    /// A first check, before a corpus is read or weights are sent.
    pub fn check(&self, layout: &Layout, optimizer: Algorithm, precision: Precision) -> Result<()> {
        let RankMemory { device, usable_bytes, scratch_bytes } = &self.least;
        let is_on_host = scratch_bytes.is_none();
        let state = |precision| Footprint::of_state(layout, optimizer, precision, is_on_host);
        match self.members.len() as u64 {
            _ if self.can_grow => Ok(()),
            ranks @ 2.. if self.wish.stage != Some(ZeroStage::Unsharded) => {
                state(Precision::F32).shared_by(ranks).check_state(device, *usable_bytes)
            }
            _ => state(if is_on_host { Precision::F32 } else { precision })
                .check_state(device, *usable_bytes),
        }
    }

    pub fn choose(&self, assembly: &Assembly, job: &Job) -> Result<Choice> {
        // The others are spares.
        let members = &self.members[..self.members.len().min(job.max_ranks())];
        Choice::for_job(assembly, job, &self.least, members, self.wish, self.can_grow)
    }
}
