//! The [`Collective`] trait, with NCCL and an embedded ring.

mod abort;
pub mod nccl;
pub mod ring;

use std::time::{Duration, Instant};

use anyhow::Result;
use coord_compute::Buffer;

pub use abort::Abort;

/// The ranks of one generation. Every rank makes the same calls, in the same order, with the same
/// lengths, and every rank receives the same bits. After an error the collective is of no further
/// use. Dropping it aborts whatever is under way.
pub trait Collective: Send {
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// Starts to sum `values` (`f32`) over the ranks, in place, once the backend's work so far is
    /// done. Nothing else may touch them until [`Collective::wait`] returns.
    fn start_all_reduce(&mut self, values: &Buffer) -> Result<()>;

    /// As [`Collective::start_all_reduce`] at half the bytes: whatever leaves a rank is rounded to
    /// `bf16`. The ranks still end with the same bits.
    fn start_rounded_all_reduce(&mut self, values: &Buffer) -> Result<()>;

    /// Returns once every all-reduce that was started is seen to be complete.
    fn wait(&mut self) -> Result<()>;

    /// Sums a few numbers on the host, wrapping. No all-reduce may be under way.
    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()>;

    /// [`Collective::wait`] and [`Collective::sum_counters`], for one wait of the host. It calls
    /// `then` once, to queue work on the backend that reads the sums. That work may run even though
    /// the collective fails, so it must change nothing. Returns how long the other ranks took
    /// after this one's backend was ready.
    fn finish(
        &mut self,
        counters: &mut [u64],
        then: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let started = Instant::now();
        self.wait()?;
        self.sum_counters(counters)?;
        let waited = started.elapsed();
        then().map(|()| waited)
    }

    /// Gives every rank the `values` of rank `root`. No all-reduce may be under way. After an
    /// error, the other ranks' `values` may hold anything.
    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()>;
}

/// A rank that is alone.
pub struct Solo;

impl Collective for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn start_all_reduce(&mut self, _: &Buffer) -> Result<()> {
        Ok(())
    }

    fn start_rounded_all_reduce(&mut self, _: &Buffer) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn sum_counters(&mut self, _: &mut [u64]) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _: &Buffer, _: usize) -> Result<()> {
        Ok(())
    }
}
