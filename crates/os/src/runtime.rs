//! The one asynchronous runtime of a program.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Enough for the files, and the blocks from a distant bucket, that are read and written at once.
/// On Windows, every pipe to a child takes one too.
const BLOCKING_THREADS: usize = if cfg!(windows) { 4096 } else { 32 };

/// One thread does: neither a coordinator nor a worker takes part in a step. A worker's ranks also
/// rely on it, since Linux signals a child when the *thread* that started it ends.
pub fn block_on(program: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .build()?;
    let result = runtime.block_on(program);
    // A name look-up that is stuck must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Its first tick comes after one period, and those that were missed are not made up for.
pub fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval_at(Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
