//! What earlier launches have left for this one.

use std::collections::HashMap;

use coord_job::{Job, Origin};
use coord_transport::Keys;

use crate::checkpoints::Checkpoints;
use crate::folder::{ClusterRecord, address};
use crate::hosts::Host;
use crate::machine::{MemberId, Membership};

/// Ends the job's ranks on hosts that it no longer lists.
pub async fn dismiss_former_hosts(record: &mut ClusterRecord, listed: &[Host], keys: &Keys) {
    let mut former = record.clone();
    listed.iter().for_each(|host| former.forget(host));
    if record.may_be_live() {
        for failure in record.dismiss(former.hosts(), keys).await {
            tracing::warn!(
                "a host that had ranks of this job cannot be told to end them: {failure}"
            );
        }
    }
}

/// `generation` is the one in the job's status, which is all that an older folder has.
pub fn membership(record: &ClusterRecord, listed: &[Host], generation: u64) -> Membership {
    let index: HashMap<_, _> = listed.iter().map(address).zip(0..).collect();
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
