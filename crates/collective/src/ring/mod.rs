//! The embedded collective: the ranks form a ring, and host buffers travel round it, through shared
//! memory within a host and over TCP between hosts. Exchanges run beside the arithmetic.

mod algorithms;
mod coding;
mod handshake;
mod links;
mod reducer;
mod shared;
mod spin;
mod tcp;
mod wide;

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_compute::Buffer;
use coord_job::refuse;

use crate::{Abort, Collective, Exchange, Mark};
use links::Links;
use reducer::Reducer;

/// A port on which a rank awaits the rank before it.
pub struct RingListener(TcpListener);

impl RingListener {
    pub fn bind(address: IpAddr) -> Result<Self> {
        let listener = TcpListener::bind((address, 0));
        listener
            .map(Self)
            .with_context(|| format!("cannot listen on {address} for the other ranks"))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }
}

pub struct RingOptions<'a> {
    pub rank: usize,
    /// At least two.
    pub world_size: usize,
    /// The next rank's [`RingListener::address`].
    pub next: SocketAddr,
    /// Known to these ranks alone. A connection that cannot prove it is dropped unheard.
    pub secret: &'a [u8],
    /// How long the neighbours may take to connect.
    pub connect_deadline: Duration,
    /// How long a neighbour may then stay silent when it is waited for.
    pub silence_deadline: Duration,
    pub abort: Abort,
    /// Grows with every byte sent or received, which tells a slow link from a dead one.
    pub bytes_moved: Arc<AtomicU64>,
}

/// The context of an error on the way to or from this neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no connection with rank {0}")]
pub struct Unreachable(pub usize);

/// The context of a call to this neighbour that was refused, or not answered in good time. Unlike
/// [`Unreachable`], it is never a mere echo of trouble elsewhere in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {0} does not answer")]
pub struct Unanswered(pub usize);

/// When a link runs through shared memory. It does so only if both its ranks allow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Between processes of one user in one network namespace.
    WithinHost,
    Never,
}

impl Sharing {
    pub fn from_environment() -> Result<Self> {
        let setting = std::env::var_os("COORD_SHARED_MEMORY").unwrap_or_default();
        Ok(match setting.to_str() {
            Some("" | "1") => Self::WithinHost,
            Some("0") => Self::Never,
            _ => refuse!("COORD_SHARED_MEMORY is {setting:?}; set it to 1, or to 0 for TCP only"),
        })
    }
}

pub struct Ring {
    rank: usize,
    world_size: usize,
    reducer: Reducer,
}

impl Ring {
    /// Shares memory as `COORD_SHARED_MEMORY` allows.
    pub fn connect(listener: RingListener, options: &RingOptions<'_>) -> Result<Self> {
        Self::connect_with(listener, options, Sharing::from_environment()?)
    }

    pub fn connect_with(
        listener: RingListener,
        options: &RingOptions<'_>,
        sharing: Sharing,
    ) -> Result<Self> {
        let (from_previous, to_next) = handshake::meet_neighbours(&listener.0, options)?;
        let (inlet, outlet) = shared::best_links(from_previous, to_next, options, sharing)?;
        let reducer = Reducer::new(Links::new(inlet, outlet, options))?;
        Ok(Self { rank: options.rank, world_size: options.world_size, reducer })
    }
}

impl Collective for Ring {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        self.reducer.start(exchange, values)
    }

    fn mark(&mut self) -> Result<Mark> {
        Ok(self.reducer.mark())
    }

    fn wait_for(&mut self, mark: Mark) -> Result<Duration> {
        let started = Instant::now();
        self.reducer.wait_for(mark).map(|()| started.elapsed())
    }

    fn wait(&mut self) -> Result<()> {
        self.reducer.finish_then(|_| Ok(()))
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        self.reducer.finish_then(|links| algorithms::sum_counters(links, counters))
    }
}
