//! What earlier launches have left for this one.

use std::collections::{HashMap, HashSet};

use coord_job::{Job, Origin};

use crate::checkpoints::Checkpoints;
use crate::folder::{ClusterRecord, address};
use crate::hosts::Host;
use crate::machine::{MemberId, Membership};

/// Hosts that the job no longer lists, and that may have its ranks or its newest checkpoint.
pub fn former_hosts(record: &ClusterRecord, listed: &[Host]) -> Vec<Host> {
    let listed: HashSet<_> = listed.iter().map(address).collect();
    record.hosts().into_iter().filter(|host| !listed.contains(&address(host))).collect()
}

/// `generation` is the one in the job's status, which is all that an older folder has.
pub fn membership(record: &ClusterRecord, hosts: &[Host], generation: u64) -> Membership {
    let index: HashMap<_, _> = hosts.iter().map(address).zip(0..).collect();
    let seat = |(host, slot): &(_, u32)| Some(MemberId { host: *index.get(host)?, slot: *slot });
    let mut seats: Vec<_> = record.seats.iter().filter_map(seat).collect();
    seats.sort_unstable();
    Membership {
        generation: record.generation.max(generation),
        oldest_valid: record.oldest_valid_generation,
        seats,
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
