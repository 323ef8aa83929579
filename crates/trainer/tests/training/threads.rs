//! A collective of threads.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_collective::Collective;
use coord_compute::Buffer;
use coord_trainer::Trainer;

pub struct Threads {
    rank: usize,
    to: Vec<Sender<Vec<u64>>>,
    from: Vec<Receiver<Vec<u64>>>,
    /// Each with its bits at the start, which must not change before the wait.
    started: Vec<(Buffer, Vec<u64>)>,
    /// Steps and broadcasts that succeed before one fails, after it has done its work.
    pub successes: usize,
    /// Sums of counters that succeed before one fails.
    pub sums: usize,
}

impl Threads {
    fn group(size: usize) -> Vec<Self> {
        let alone = |rank| Self {
            rank,
            to: vec![],
            from: vec![],
            started: vec![],
            successes: usize::MAX,
            sums: usize::MAX,
        };
        let mut group: Vec<_> = (0..size).map(alone).collect();
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            let (sender, receiver) = channel();
            group[from].to.push(sender);
            group[to].from.push(receiver);
        }
        group
    }

    fn all_gather(&self, own: &[u64]) -> Result<Vec<Vec<u64>>> {
        self.to.iter().try_for_each(|peer| peer.send(own.to_vec()))?;
        let all = self.from.iter().map(Receiver::recv).collect::<Result<Vec<_>, _>>()?;
        ensure!(all.iter().all(|theirs| theirs.len() == own.len()), "the ranks' calls differ");
        Ok(all)
    }

    fn succeed(&mut self) -> Result<()> {
        self.successes = self.successes.checked_sub(1).context("the link broke")?;
        Ok(())
    }
}

fn bits(buffer: &Buffer) -> Result<Vec<u64>> {
    Ok(buffer.host_read::<u32>()?.iter().map(|&bits| bits.into()).collect())
}

impl Collective for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.to.len()
    }

    fn start_all_reduce(&mut self, values: &Buffer) -> Result<()> {
        self.started.push((values.clone(), bits(values)?));
        Ok(())
    }

    fn start_rounded_all_reduce(&mut self, _: &Buffer) -> Result<()> {
        bail!("these tests' jobs sum in f32")
    }

    fn wait(&mut self) -> Result<()> {
        for (buffer, at_start) in std::mem::take(&mut self.started) {
            ensure!(bits(&buffer)? == at_start, "a bucket was written during its all-reduce");
            let all = self.all_gather(&at_start)?;
            for (index, sum) in buffer.host_write::<f32>()?.iter_mut().enumerate() {
                *sum = all.iter().map(|theirs| f32::from_bits(theirs[index] as u32)).sum();
            }
        }
        Ok(())
    }

    fn finish(
        &mut self,
        counters: &mut [u64],
        then: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        self.wait()?;
        self.sum_counters(counters)?;
        then()?;
        self.succeed().map(|()| Duration::ZERO)
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        let all = self.all_gather(counters)?;
        self.sums = self.sums.checked_sub(1).context("the link broke")?;
        for (index, sum) in counters.iter_mut().enumerate() {
            *sum = all.iter().map(|theirs| theirs[index]).fold(0, u64::wrapping_add);
        }
        Ok(())
    }

    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()> {
        let all = self.all_gather(&bits(values)?)?;
        for (value, &bits) in values.host_write::<u32>()?.iter_mut().zip(&all[root]) {
            // As with NCCL, one that fails may leave anything behind.
            *value = if self.successes == 0 && self.rank != root { 7 } else { bits as u32 };
        }
        self.succeed()
    }
}

/// Runs `work` on every trainer at once, with a new collective for it to join.
pub fn on_each<T: Send>(
    trainers: &mut [Trainer],
    work: impl Fn(&mut Trainer, Threads) -> T + Sync,
) -> Vec<T> {
    let group = Threads::group(trainers.len());
    thread::scope(|scope| {
        let ranks = trainers.iter_mut().zip(group).map(|(trainer, collective)| {
            scope.spawn(|| {
                // Leaving even after a panic keeps the other ranks from waiting for ever.
                let leaving = Leaving(trainer);
                work(leaving.0, collective)
            })
        });
        ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

struct Leaving<'a>(&'a mut Trainer);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.leave();
    }
}
