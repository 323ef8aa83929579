//! A collective of threads.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coord_collective::{Collective, Exchange, Mark};
use coord_compute::Buffer;
use coord_job::Precision;
use coord_trainer::Trainer;

pub struct Threads {
    rank: usize,
    to: Vec<Sender<Vec<u64>>>,
    from: Vec<Receiver<Vec<u64>>>,
    /// Each with its bits at the start, which must not change before the wait.
    started: VecDeque<(Exchange, Buffer, Vec<u64>)>,
    ended: u64,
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
            started: VecDeque::new(),
            ended: 0,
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

    fn swap(&self, own: &[u64]) -> Result<Vec<Vec<u64>>> {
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

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        self.started.push_back((exchange, values.clone(), bits(values)?));
        Ok(())
    }

    fn mark(&mut self) -> Result<Mark> {
        Ok(Mark(self.ended + self.started.len() as u64))
    }

    /// Nothing moves before it is waited for, so a rank that forgets to wait reads the old values.
    fn wait_for(&mut self, Mark(count): Mark) -> Result<Duration> {
        while self.ended < count
            && let Some((exchange, buffer, at_start)) = self.started.pop_front()
        {
            ensure!(bits(&buffer)? == at_start, "a buffer was written during its exchange");
            let all = self.swap(&at_start)?;
            let sum = |index: usize| all.iter().map(|it| f32::from_bits(it[index] as u32)).sum();
            for (index, value) in buffer.host_write::<f32>()?.iter_mut().enumerate() {
                *value = match exchange {
                    Exchange::AllReduce(Precision::F32) => sum(index),
                    Exchange::Reduce { root, .. } if root == self.rank => sum(index),
                    // As with NCCL, one that fails may leave anything behind.
                    Exchange::Broadcast { root } if self.successes > 0 || root == self.rank => {
                        f32::from_bits(all[root][index] as u32)
                    }
                    _ => f32::NAN,
                };
            }
            self.ended += 1;
            if matches!(exchange, Exchange::Broadcast { .. }) {
                self.succeed()?;
            }
        }
        Ok(Duration::ZERO)
    }

    fn wait(&mut self) -> Result<()> {
        self.wait_for(Mark(u64::MAX)).map(drop)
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
        let all = self.swap(counters)?;
        self.sums = self.sums.checked_sub(1).context("the link broke")?;
        for (index, sum) in counters.iter_mut().enumerate() {
            *sum = all.iter().map(|theirs| theirs[index]).fold(0, u64::wrapping_add);
        }
        Ok(())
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
