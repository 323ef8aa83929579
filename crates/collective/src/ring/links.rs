//! A rank's two connections, driven together so that neither direction can block the other.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{RingOptions, Unreachable};
use crate::Abort;

/// How soon a wait notices an abort.
const ABORT_POLL: Duration = Duration::from_millis(10);

pub struct Links {
    pub rank: usize,
    pub world_size: usize,
    from_previous: TcpStream,
    to_next: TcpStream,
    silence_deadline: Duration,
    abort: Abort,
    bytes_moved: Arc<AtomicU64>,
}

impl Links {
    pub fn new(
        from_previous: TcpStream,
        to_next: TcpStream,
        options: &RingOptions<'_>,
    ) -> Result<Self> {
        for socket in [&from_previous, &to_next] {
            socket.set_nodelay(true)?;
        }
        let RingOptions { rank, world_size, silence_deadline, .. } = *options;
        let (abort, bytes_moved) = (options.abort.clone(), options.bytes_moved.clone());
        Ok(Self { rank, world_size, from_previous, to_next, silence_deadline, abort, bytes_moved })
    }

    /// The rank that is `hops` before this one.
    pub fn behind(&self, hops: usize) -> usize {
        (self.rank + self.world_size - hops % self.world_size) % self.world_size
    }

    /// Sends `outgoing` to the next rank while it fills `incoming` from the previous one.
    pub fn exchange(&mut self, mut outgoing: &[u8], mut incoming: &mut [u8]) -> Result<()> {
        let (previous, next) = (self.behind(1), self.behind(self.world_size - 1));
        self.abort.check()?;
        while !(outgoing.is_empty() && incoming.is_empty()) {
            let (mut sent, mut received) = (0, 0);
            if !outgoing.is_empty() {
                sent = progress(self.to_next.write(outgoing)).context(Unreachable(next))?;
                outgoing = &outgoing[sent..];
            }
            if !incoming.is_empty() {
                received =
                    progress(self.from_previous.read(incoming)).context(Unreachable(previous))?;
                incoming = &mut incoming[received..];
            }
            self.bytes_moved.fetch_add((sent + received) as u64, Ordering::Relaxed);
            if sent + received == 0 {
                let mut sockets = [
                    PollFd::new(&self.to_next, PollFlags::OUT),
                    PollFd::new(&self.from_previous, PollFlags::IN),
                ];
                let awaited =
                    usize::from(outgoing.is_empty())..2 - usize::from(incoming.is_empty());
                if !await_ready(&mut sockets[awaited], self.silence_deadline, &self.abort)? {
                    let silent = Unreachable(if incoming.is_empty() { next } else { previous });
                    let waited = self.silence_deadline;
                    return Err(anyhow!("it has been silent for {waited:?}").context(silent));
                }
            }
        }
        Ok(())
    }
}

/// The bytes that a non-blocking call moved; a closed connection is an error.
pub fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => other,
    }
}

/// False if no socket became ready in time.
pub fn await_ready(sockets: &mut [PollFd<'_>], patience: Duration, abort: &Abort) -> Result<bool> {
    let (started, turn) = (Instant::now(), Timespec::try_from(ABORT_POLL)?);
    while started.elapsed() < patience {
        abort.check()?;
        if rustix::io::retry_on_intr(|| poll(sockets, Some(&turn)))? > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}
