//! The rank process, which joins the trainer to its worker.

mod backups;
mod blocks;
mod device_check;
mod devices;
mod heartbeat;
mod job_folder;
mod link;
mod lookahead;
pub mod machine;
mod rank;
mod reporter;
mod ring_timing;
mod saving;
mod watched;
mod wgpu;

use anyhow::Result;
use coord_job::{Refusal, Report};
use coord_model::Registry;

pub use device_check::DeviceCheck;
use link::Link;
use rank::Rank;
pub use ring_timing::time_ring;
pub use wgpu::adapters;

/// Trains as the worker on standard input directs, until that worker ends the process.
/// `cache_bytes` is how much of the worker's cache the rank may fill ahead of need.
pub fn run(cache_bytes: u64, registry: &Registry) -> Result<()> {
    let (link, spec) = Link::open()?;
    let reporter = link.reporter.clone();
    // Nothing is dropped after a failure, since freeing a lost GPU's memory may never return.
    let mut rank = Rank::new(link, spec, cache_bytes, registry);
    let failure = |error: &anyhow::Error| Report::Failed {
        message: format!("{error:#}"),
        refused: error.is::<Refusal>(),
    };
    reporter.report(match &mut rank {
        Ok(rank) => failure(&rank.serve().unwrap_err()),
        Err(error) => failure(error),
    });
    loop {
        std::thread::park();
    }
}
