//! A rank's two connections, driven together so that neither direction can block the other.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::RingOptions;

pub struct Links {
    pub rank: usize,
    pub world_size: usize,
    from_previous: TcpStream,
    to_next: TcpStream,
    silence_deadline: Duration,
}

impl Links {
    pub fn new(
        from_previous: TcpStream,
        to_next: TcpStream,
        options: &RingOptions<'_>,
    ) -> Result<Self> {
        for socket in [&from_previous, &to_next] {
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
        }
        let RingOptions { rank, addresses, silence_deadline, .. } = *options;
        Ok(Self { rank, world_size: addresses.len(), from_previous, to_next, silence_deadline })
    }

    /// The rank that is `hops` before this one.
    pub fn behind(&self, hops: usize) -> usize {
        (self.rank + self.world_size - hops % self.world_size) % self.world_size
    }

    /// Sends `outgoing` to the next rank while it fills `incoming` from the previous one.
    pub fn exchange(&mut self, mut outgoing: &[u8], mut incoming: &mut [u8]) -> Result<()> {
        let (previous, next) = (self.behind(1), self.behind(self.world_size - 1));
        let lost = |rank| format!("lost the connection with rank {rank}");
        while !(outgoing.is_empty() && incoming.is_empty()) {
            let (mut sent, mut received) = (0, 0);
            if !outgoing.is_empty() {
                sent = progress(self.to_next.write(outgoing)).with_context(|| lost(next))?;
                outgoing = &outgoing[sent..];
            }
            if !incoming.is_empty() {
                received =
                    progress(self.from_previous.read(incoming)).with_context(|| lost(previous))?;
                incoming = &mut incoming[received..];
            }
            if sent + received == 0 {
                let mut sockets = [
                    PollFd::new(&self.to_next, PollFlags::OUT),
                    PollFd::new(&self.from_previous, PollFlags::IN),
                ];
                let awaited =
                    usize::from(outgoing.is_empty())..2 - usize::from(incoming.is_empty());
                ensure!(
                    await_ready(&mut sockets[awaited], self.silence_deadline)?,
                    "rank {} has been silent for {:?}",
                    if incoming.is_empty() { next } else { previous },
                    self.silence_deadline
                );
            }
        }
        Ok(())
    }
}

/// The bytes that a non-blocking call moved; a closed connection is an error.
fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => other,
    }
}

/// False if no socket became ready in time.
pub fn await_ready(sockets: &mut [PollFd<'_>], patience: Duration) -> Result<bool> {
    let patience = Timespec::try_from(patience)?;
    Ok(rustix::io::retry_on_intr(|| poll(sockets, Some(&patience)))? > 0)
}
