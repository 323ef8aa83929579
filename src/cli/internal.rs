//! The hidden subcommands by which a program runs its own executable as a rank, as a probe of the
//! host or the ring, or as the worker of one job; and the one that writes the man pages. Both `coord` and
//! `coord-worker` have them.

use std::path::Path;

use anyhow::Result;
use coord_cluster::workers::job_worker;
use coord_doctor::gather;
use coord_model::Registry;
use coord_worker::{
    MONITOR_SUBCOMMAND, PROBE_SUBCOMMAND, RANK_SUBCOMMAND, REAPER_SUBCOMMAND, RING_SUBCOMMAND,
};

use super::man;

/// `None` if the command line is a user's.
pub fn run_if_asked(registry: &Registry) -> Option<Result<()>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let (subcommand, args) = args.split_first()?;
    Some(match (subcommand.to_str()?, args) {
        (RANK_SUBCOMMAND, [cache_bytes]) => {
            coord_rank::run(cache_bytes.to_str()?.parse().ok()?, registry)
        }
        (REAPER_SUBCOMMAND, []) => coord_os::runtime::block_on(coord_worker::reap()),
        (PROBE_SUBCOMMAND, [offer]) => {
            coord_worker::print_devices(offer.to_str()?, coord_rank::adapters)
        }
        (MONITOR_SUBCOMMAND, uuids) => coord_worker::print_gpu_stats(&Vec::from_iter(
            uuids.iter().filter_map(|it| it.to_str()),
        )),
        (job_worker::SUBCOMMAND, [state_dir]) => {
            job_worker::serve(Path::new(state_dir), registry.names())
        }
        (man::SUBCOMMAND, [folder]) => man::write_pages(Path::new(folder)),
        (gather::SUBCOMMAND, [question]) => {
            gather::print_answer(question.to_str()?, coord_rank::adapters)
        }
        (RING_SUBCOMMAND, []) => coord_rank::time_ring(),
        _ => return None,
    })
}
