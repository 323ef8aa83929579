//! What earlier launches have left for this one.

use std::collections::{HashMap, HashSet};

use coord_cluster::hosts::Host;
use coord_folder::ClusterRecord;
use coord_folder::checkpoints::Checkpoints;
use coord_job::{Job, Origin};

use crate::machine::{MemberId, Membership};

/// Hosts that the job no longer lists, and that may have its ranks or its newest checkpoint.
pub fn former_hosts(record: &ClusterRecord, listed: &[Host]) -> Vec<Host> {
    let listed: HashSet<_> = listed.iter().map(Host::to_record).collect();
    record.hosts.iter().filter(|host| !listed.contains(host)).map(Host::recorded).collect()
}

/// `generation` is the one in the job's status, which is all that an older folder has.
pub fn membership(record: &ClusterRecord, hosts: &[Host], generation: u64) -> Membership {
    let index: HashMap<_, _> = hosts.iter().map(Host::to_record).zip(0..).collect();
    let member = |(host, slot): &(_, u32)| Some(MemberId { host: *index.get(host)?, slot: *slot });
    let mut ranks: Vec<_> = record.ranks.iter().filter_map(member).collect();
    ranks.sort_unstable();
    Membership {
        generation: record.generation.max(generation),
        oldest_valid: record.oldest_valid_generation,
        ranks,
    }
}

/// Where the state comes from if neither the folder nor any host has one.
pub fn first_origin(
    job: &Job,
    checkpoints: &Checkpoints,
    has_weights: bool,
) -> Result<Origin, String> {
    checkpoints.check_untrained().map_err(|error| format!("{error:#}"))?;
    match (has_weights, job.train) {
        (true, _) => Ok(Origin::Weights),
        (false, true) => Ok(Origin::Seed),
        (false, false) => Err(
            "there is no model to evaluate. Add --do_train, or --init_checkpoint, or name an --output_dir that has a checkpoint".into(),
        ),
    }
}
