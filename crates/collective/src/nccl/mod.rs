//! Collectives between GPUs, through NCCL, on a stream of their own.

mod caller;
mod library;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coord_compute::Buffer;
use coord_compute::cuda::{CudaBackend, locate};
use coord_cuda::{Event, Memory, Stream};

use crate::{Abort, Collective};
use caller::{Caller, Patience};
use library::Operation;
pub use library::unique_id;

const COUNTERS_AT_ONCE: usize = 512;

/// A wait yields for this long before it starts to sleep, since most end sooner.
const EAGER: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

pub struct Nccl {
    /// First, so that NCCL is aborted before any memory is freed, which would wait for it.
    caller: Caller,
    rank: usize,
    world_size: usize,
    patience: Patience,
    stream: Arc<Stream>,
    compute: Arc<Stream>,
    computed: Event,
    counters: Memory,
    /// Keeps alive what NCCL is working on.
    in_flight: Vec<Buffer>,
}

impl Nccl {
    /// Joins the ranks that were given the same `id`, which one of them got from [`unique_id`].
    /// This, and every later wait, gives up after `deadline` or once `abort` is triggered.
    pub fn connect(
        backend: &CudaBackend,
        id: &[u8],
        rank: usize,
        world_size: usize,
        deadline: Duration,
        abort: Abort,
    ) -> Result<Self> {
        ensure!(rank < world_size, "there is no rank {rank} among {world_size}");
        let compute = backend.stream().clone();
        let stream = Arc::new(Stream::urgent(compute.device())?);
        let computed = Event::new(compute.device())?;
        let counters = Memory::allocate(compute.device(), 2 * COUNTERS_AT_ONCE)?;
        let patience = Patience { deadline, abort };
        let caller = Caller::connect(stream.clone(), id, rank, world_size, patience.clone())
            .with_context(|| format!("rank {rank} of {world_size} cannot join through NCCL"))?;
        let in_flight = Vec::with_capacity(64);
        Ok(Self {
            caller,
            rank,
            world_size,
            patience,
            stream,
            compute,
            computed,
            counters,
            in_flight,
        })
    }

    /// Queues `operation` behind the backend's work so far.
    fn start(&mut self, operation: Operation, values: &Buffer) -> Result<()> {
        let span = locate(values, self.stream.device())?;
        self.stream.follow(&self.compute, &mut self.computed)?;
        self.in_flight.push(values.clone());
        self.caller.call(operation, span)
    }

    /// Polls, because a wait inside the driver would never end if a peer were gone.
    fn drain(&mut self) -> Result<()> {
        let started = Instant::now();
        loop {
            // In this order: a failed operation also leaves the stream idle.
            let idle = self.stream.is_idle()?;
            self.caller.check()?;
            if idle {
                return Ok(());
            }
            self.patience.check(started)?;
            if started.elapsed() < EAGER { thread::yield_now() } else { thread::sleep(NAP) }
        }
    }
}

impl Drop for Nccl {
    /// Our share of a collective is done before the peers have received it, so an abort after
    /// the last one could leave them waiting. With work under way, the caller's drop aborts.
    fn drop(&mut self) {
        let is_calm = self.in_flight.is_empty() && !self.patience.abort.is_triggered();
        if is_calm && self.stream.is_idle().unwrap_or(false) {
            self.caller.close();
        }
    }
}

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn start_all_reduce(&mut self, values: &Buffer) -> Result<()> {
        self.start(Operation::SumFloats, values)
    }

    fn wait(&mut self) -> Result<()> {
        self.drain().inspect_err(|_| self.caller.abort())?;
        self.in_flight.clear();
        Ok(())
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        // The copies wait without a deadline, so they must find the stream idle.
        self.wait()?;
        for counters in counters.chunks_mut(COUNTERS_AT_ONCE) {
            let span = self.counters.span().slice(0..2 * counters.len())?;
            self.stream.upload(bytemuck::cast_slice(counters), span)?;
            self.caller.call(Operation::SumCounters, span)?;
            self.wait()?;
            self.stream.download(span, bytemuck::cast_slice_mut(counters))?;
        }
        Ok(())
    }

    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()> {
        ensure!(root < self.world_size, "there is no rank {root} among {}", self.world_size);
        self.start(Operation::Broadcast { root }, values)?;
        self.wait()
    }
}
