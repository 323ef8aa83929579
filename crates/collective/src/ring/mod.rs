//! The embedded collective: the ranks form a ring of TCP connections, and host buffers travel
//! round it. All-reduces run on a thread of their own, beside the backward pass.

mod algorithms;
mod handshake;
mod links;

use std::fmt;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_compute::Buffer;

use crate::{Abort, Collective};
use links::Links;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreachable(pub usize);

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "no connection with rank {}", self.0)
    }
}

/// The context of a call to this neighbour that was refused, or not answered in good time. Unlike
/// [`Unreachable`], it is never a mere echo of trouble elsewhere in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unanswered(pub usize);

impl fmt::Display for Unanswered {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} does not answer", self.0)
    }
}

pub struct Ring {
    rank: usize,
    world_size: usize,
    links: Arc<Mutex<Links>>,
    /// Shutting these down wakes the reducer from any wait.
    sockets: [TcpStream; 2],
    reducer: Option<(Sender<Buffer>, JoinHandle<()>)>,
    results: Receiver<Result<()>>,
    under_way: usize,
}

impl Ring {
    pub fn connect(listener: RingListener, options: &RingOptions<'_>) -> Result<Self> {
        let (rank, world_size) = (options.rank, options.world_size);
        let (from_previous, to_next) = handshake::meet_neighbours(&listener.0, options)?;
        let sockets = [from_previous.try_clone()?, to_next.try_clone()?];
        let links = Arc::new(Mutex::new(Links::new(from_previous, to_next, options)?));
        let (queue, queued) = mpsc::channel::<Buffer>();
        let (finished, results) = mpsc::channel();
        let reducer_links = links.clone();
        let mut scratch = vec![0.0; algorithms::SEGMENT];
        let thread = std::thread::Builder::new().name("ring".into()).spawn(move || {
            for buffer in queued {
                let result = buffer.host_write().and_then(|mut values| {
                    algorithms::all_reduce(&mut lock(&reducer_links), &mut values, &mut scratch)
                });
                let failed = result.is_err();
                if finished.send(result).is_err() || failed {
                    return;
                }
            }
        })?;
        Ok(Self {
            rank,
            world_size,
            links,
            sockets,
            reducer: Some((queue, thread)),
            results,
            under_way: 0,
        })
    }
}

fn lock(links: &Mutex<Links>) -> MutexGuard<'_, Links> {
    links.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Collective for Ring {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn start_all_reduce(&mut self, values: &Buffer) -> Result<()> {
        self.under_way += 1;
        match &self.reducer {
            Some((queue, _)) if queue.send(values.clone()).is_ok() => Ok(()),
            // The reducer stopped at an error, which is among the results.
            _ => self.wait(),
        }
    }

    fn wait(&mut self) -> Result<()> {
        for _ in 0..std::mem::take(&mut self.under_way) {
            self.results.recv().context("the ring has already failed")??;
        }
        Ok(())
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        algorithms::sum_counters(&mut lock(&self.links), counters)
    }

    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()> {
        algorithms::broadcast(&mut lock(&self.links), &mut values.host_write()?, root)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
        if let Some((queue, thread)) = self.reducer.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}
