//! The ring for buffers on a GPU. Each goes down to host memory when its exchange starts, travels
//! while the GPU computes on, and goes up again when it is waited for.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use coord_compute::{Buffer, HostStorage, Transfers};

use crate::ring::Ring;
use crate::{Collective, Exchange, Mark};

/// Buffers are cut into parts of at most this size, so that any host buffer serves any part.
const PART_BYTES: usize = 8 << 20;
/// The host never holds more than so many.
const MOST_PARTS: usize = 128;

pub struct Staged {
    ring: Ring,
    transfers: Box<dyn Transfers>,
    under_way: VecDeque<Part>,
    spare: Vec<Buffer>,
    /// The ring's exchanges that have been waited for.
    ended: u64,
}

struct Part {
    on_host: Buffer,
    /// `None` if this rank only sends.
    destination: Option<Buffer>,
}

impl Staged {
    pub fn new(ring: Ring, transfers: Box<dyn Transfers>) -> Self {
        Self { ring, transfers, under_way: VecDeque::new(), spare: Vec::new(), ended: 0 }
    }

    fn start_part(&mut self, exchange: Exchange, values: Buffer) -> Result<()> {
        if self.under_way.len() == MOST_PARTS {
            self.ring.mark()?;
            self.wait_for(Mark(self.ended + 1))?;
        }
        let (sends, receives) = match exchange {
            Exchange::AllReduce(_) => (true, true),
            Exchange::Reduce { root, .. } => (true, root == self.rank()),
            Exchange::Broadcast { root } => (root == self.rank(), root != self.rank()),
        };
        let on_host = self.spare.pop().map_or_else(|| HostStorage::allocate(PART_BYTES / 4), Ok)?;
        let words = on_host.prefix(values.bytes().div_ceil(4));
        if sends {
            let mut words = words.host_write::<u32>()?;
            self.transfers.download(&values, &mut cast_slice_mut(&mut words)[..values.bytes()])?;
        }
        self.under_way.push_back(Part { on_host, destination: receives.then_some(values) });
        self.ring.start(exchange, &words)
    }
}

impl Collective for Staged {
    fn rank(&self) -> usize {
        self.ring.rank()
    }

    fn world_size(&self) -> usize {
        self.ring.world_size()
    }

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        let step = PART_BYTES / values.element().bytes();
        (0..values.len()).step_by(step).try_for_each(|first| {
            self.start_part(exchange, values.slice(first..values.len().min(first + step)))
        })
    }

    fn mark(&mut self) -> Result<Mark> {
        self.ring.mark()
    }

    /// Each part goes up while the next is still on its way.
    fn wait_for(&mut self, Mark(count): Mark) -> Result<Duration> {
        let started = Instant::now();
        self.transfers.flush()?;
        while self.ended < count
            && let Some(Part { on_host, destination }) = self.under_way.pop_front()
        {
            self.ended += 1;
            self.ring.wait_for(Mark(self.ended))?;
            if let Some(to) = destination {
                self.transfers
                    .upload(&cast_slice(&on_host.host_read::<u32>()?)[..to.bytes()], &to)?;
            }
            self.spare.push(on_host);
        }
        Ok(started.elapsed())
    }

    fn wait(&mut self) -> Result<()> {
        let all = self.ring.mark()?;
        self.wait_for(all)?;
        self.ring.wait()
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        self.ring.sum_counters(counters)
    }
}
