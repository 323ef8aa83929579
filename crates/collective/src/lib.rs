//! The [`Collective`] trait, with NCCL and an embedded ring.

mod abort;
pub mod nccl;
pub mod ring;
mod staged;

use std::time::{Duration, Instant};

use anyhow::Result;
use coord_compute::Buffer;
use coord_job::Precision;

pub use abort::Abort;
pub use staged::Staged;

/// What the ranks do with a buffer, in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    /// Sums `f32` values for every rank. With `bf16`, whatever leaves a rank is rounded, which
    /// halves the bytes. The ranks still end with the same bits.
    AllReduce(Precision),
    /// Likewise for rank `root` alone. The others' values may then be anything.
    Reduce { wire: Precision, root: usize },
    /// Gives every rank the values of rank `root`, in any element.
    Broadcast { root: usize },
}

/// Stands for all the exchanges that were started before it was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark(pub u64);

/// The ranks of one generation. Every rank makes the same calls, in the same order, with the same
/// lengths, and every rank receives the same bits. After an error the collective is of no further
/// use. Dropping it aborts whatever is under way.
pub trait Collective: Send {
    fn rank(&self) -> usize;

    fn world_size(&self) -> usize;

    /// Starts `exchange` once the backend's work so far is done. Nothing else may touch `values`
    /// until it has been waited for. After an error they may hold anything, but on a broadcast's root.
    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()>;

    fn mark(&mut self) -> Result<Mark>;

    /// Returns once the exchanges before `mark` have ended, while later ones go on. Only
    /// [`Collective::wait`] shows that what they brought can be trusted. Returns how long the
    /// backend has had nothing to do meanwhile.
    fn wait_for(&mut self, mark: Mark) -> Result<Duration>;

    /// Returns once every exchange that was started is seen to be complete.
    fn wait(&mut self) -> Result<()>;

    /// Sums a few numbers on the host, wrapping. No exchange may be under way.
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

    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()> {
        self.start(Exchange::Broadcast { root }, values)?;
        self.wait()
    }

    /// Returns once every rank has called it.
    fn barrier(&mut self) -> Result<()> {
        self.sum_counters(&mut [0])
    }

    /// Every rank's `own`, in the order of the ranks.
    fn all_gather(&mut self, own: &[u64]) -> Result<Vec<u64>> {
        let mut table = vec![0; own.len() * self.world_size()];
        table[own.len() * self.rank()..][..own.len()].copy_from_slice(own);
        self.sum_counters(&mut table).map(|()| table)
    }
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

    fn start(&mut self, _: Exchange, _: &Buffer) -> Result<()> {
        Ok(())
    }

    fn mark(&mut self) -> Result<Mark> {
        Ok(Mark::default())
    }

    fn wait_for(&mut self, _: Mark) -> Result<Duration> {
        Ok(Duration::ZERO)
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn sum_counters(&mut self, _: &mut [u64]) -> Result<()> {
        Ok(())
    }
}
