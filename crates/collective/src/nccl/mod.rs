//! Collectives between GPUs, through NCCL, on a stream of their own.

mod counters;
mod library;
mod session;

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coord_compute::Buffer;
use coord_cuda::{CudaBackend, Rounder, locate};
use coord_job::Precision;
use coord_nvidia::{Event, Span, Stream};

use crate::{Abort, Collective, Exchange, Mark};
use counters::{COUNTERS_AT_ONCE, Counters};
use library::Operation;
pub use library::{preload, unique_id};
use session::Session;

pub struct Nccl {
    /// First, so that NCCL is aborted before any memory is freed, which would wait for it.
    session: Session,
    rank: usize,
    world_size: usize,
    stream: Arc<Stream>,
    compute: Arc<Stream>,
    /// Orders either stream after the other.
    handover: Event,
    /// On the backend's stream, before and after it waits for the other ranks.
    stalled: [Event; 2],
    counters: Counters,
    /// Without one, gradients travel in `f32`.
    rounder: Option<Rounder>,
    /// Keeps alive what NCCL is working on.
    in_flight: Vec<Buffer>,
    /// The marks that may not have been reached, oldest first, and how many came before them.
    marks: VecDeque<Event>,
    marks_reached: u64,
    spare_events: Vec<Event>,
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
        let handover = Event::new(compute.device())?;
        let counters = Counters::new(&stream, world_size)?;
        let stalled = [Event::timed(compute.device())?, Event::timed(compute.device())?];
        let ending = counters.aborted.clone();
        let session =
            Session::connect(stream.clone(), id, [rank, world_size], deadline, abort, ending)
                .with_context(|| format!("rank {rank} of {world_size} cannot join through NCCL"))?;
        let in_flight = Vec::with_capacity(64);
        Ok(Self {
            session,
            rank,
            world_size,
            stream,
            compute,
            handover,
            stalled,
            counters,
            rounder: None,
            in_flight,
            marks: VecDeque::new(),
            marks_reached: 0,
            spare_events: Vec::new(),
        })
    }

    /// All ranks call it before their first sum in `bf16`. If one's
    /// kernels fail their check, all go on in `f32`.
    pub fn prepare_rounding(&mut self, backend: &CudaBackend) -> Result<()> {
        let rounder = backend.rounder(self.stream.clone())?;
        let checked = rounder.check().inspect_err(|error| {
            tracing::warn!(
                "gradients travel in f32, since this GPU rounds them wrongly: {error:#}"
            );
        });
        let mut failures = [u64::from(checked.is_err())];
        // It is kept from here on, since freeing it would wait for a collective that has failed.
        self.rounder = Some(rounder);
        self.sum_counters(&mut failures)?;
        self.rounder.take_if(|_| failures != [0]);
        Ok(())
    }

    /// Holds NCCL's next work back until the backend has done its work on `values`.
    fn take_over(&mut self, values: &Buffer) -> Result<Span> {
        let span = locate(values, self.stream.device())?;
        self.stream.follow(&self.compute, &mut self.handover)?;
        self.in_flight.push(values.clone());
        Ok(span)
    }

    /// Sums `counters`, runs `queue`, and waits until `last` has done all its work, which includes
    /// all of NCCL's. Any failure aborts, so that no stream is left behind a collective that cannot
    /// end.
    fn complete(
        &mut self,
        counters: &mut [u64],
        last: Arc<Stream>,
        queue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let started = self.counters.start(&mut self.session, counters);
        started
            .and_then(|()| queue(self))
            .and_then(|()| self.session.wait_until(|| last.is_idle()))
            .and_then(|()| self.counters.receive(counters))
            .inspect_err(|_| self.session.abort())?;
        self.in_flight.clear();
        Ok(())
    }
}

impl Drop for Nccl {
    /// Our share of a collective is done before the peers have received it, so an abort after
    /// the last one could leave them waiting. With work under way, the session's drop aborts.
    fn drop(&mut self) {
        if self.in_flight.is_empty() && self.stream.is_idle().unwrap_or(false) {
            self.session.close();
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

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        let (operation, wire) = match exchange {
            Exchange::AllReduce(wire) => (Operation::Sum { root: None }, wire),
            Exchange::Reduce { wire, root } => (Operation::Sum { root: Some(root) }, wire),
            Exchange::Broadcast { root } => (Operation::Broadcast { root }, Precision::F32),
        };
        if let Operation::Sum { root: Some(root) } | Operation::Broadcast { root } = operation {
            ensure!(root < self.world_size, "there is no rank {root} among {}", self.world_size);
        }
        let span = self.take_over(values)?;
        let Some(rounder) = self.rounder.as_ref().filter(|_| wire == Precision::Bf16) else {
            return self.session.call(operation, span);
        };
        let started = rounder.around(span, |it| self.session.call(operation, it));
        started.inspect_err(|_| self.session.abort())
    }

    fn mark(&mut self) -> Result<Mark> {
        let event = self.spare_events.pop().map_or_else(|| Event::new(self.stream.device()), Ok);
        let recorded = event.and_then(|mut event| event.record(&self.stream).map(|()| event));
        self.marks.push_back(recorded.inspect_err(|_| self.session.abort())?);
        Ok(Mark(self.marks_reached + self.marks.len() as u64))
    }

    /// The host waits, and not the backend's stream. So a rank whose peer hangs is seen to be
    /// waiting, where it would else be stuck in the driver behind a full queue of launches.
    fn wait_for(&mut self, Mark(number): Mark) -> Result<Duration> {
        let count = number.saturating_sub(self.marks_reached) as usize;
        let Some(last) = count.checked_sub(1) else { return Ok(Duration::ZERO) };
        let idle_since = OnceCell::new();
        let reached = self.session.wait_until(|| {
            let is_reached = self.marks[last].is_reached()?;
            if !is_reached && idle_since.get().is_none() && self.compute.is_idle()? {
                idle_since.get_or_init(Instant::now);
            }
            Ok(is_reached)
        });
        reached.inspect_err(|_| self.session.abort())?;
        self.spare_events.extend(self.marks.drain(..count));
        self.marks_reached = number;
        Ok(idle_since.get().map_or(Duration::ZERO, Instant::elapsed))
    }

    fn wait(&mut self) -> Result<()> {
        if self.in_flight.is_empty() {
            return Ok(());
        }
        self.complete(&mut [], self.stream.clone(), |_| Ok(()))
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        for counters in counters.chunks_mut(COUNTERS_AT_ONCE) {
            self.complete(counters, self.stream.clone(), |_| Ok(()))?;
        }
        Ok(())
    }

    fn finish(
        &mut self,
        counters: &mut [u64],
        then: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let (first, rest) = counters.split_at_mut(counters.len().min(COUNTERS_AT_ONCE));
        self.stalled[0].record(&self.compute).inspect_err(|_| self.session.abort())?;
        self.complete(first, self.compute.clone(), |nccl| {
            nccl.compute.follow(&nccl.stream, &mut nccl.handover)?;
            nccl.stalled[1].record(&nccl.compute)?;
            then()
        })?;
        self.sum_counters(rest)?;
        let milliseconds = self.stalled[1].milliseconds_since(&self.stalled[0])?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}
