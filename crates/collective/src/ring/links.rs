//! A rank's two links, driven together so that neither direction can block the other.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{BorrowedFd, OwnedFd};

use super::coding::{Arrival, Format};
use super::spin::Spin;
use super::{RingOptions, Unreachable};
use crate::Abort;

/// How soon a wait notices an abort.
const ABORT_POLL: Duration = Duration::from_millis(10);
/// The elements by which a swap sends ahead of what it has received, so that they are still in cache
/// when it adds to them. A thread in the background gets few turns, and so sends all that it can.
const LEAD: usize = 256 << 10;

/// One end of a link. None of its calls blocks.
pub trait End: Send {
    /// Shutting it down ends the link.
    fn socket(&self) -> BorrowedFd<'_>;

    /// The events of the socket to sleep until, or `None` if the link can move after all.
    fn before_sleep(&mut self) -> io::Result<Option<PollFlags>>;
}

pub trait Outlet: End {
    /// Sends the first of `values`, as [`Format::encode`] leaves them, and returns how many.
    fn send(&mut self, values: &mut [f32], format: Format) -> io::Result<usize>;

    /// Whether all that counts as sent has left.
    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }
}

pub trait Inlet: End {
    /// Receives the first of `values`, and returns how many.
    fn receive(&mut self, values: &mut [f32], format: Format, how: Arrival) -> io::Result<usize>;
}

#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub world_size: usize,
}

impl Position {
    /// The rank that is `hops` before this one.
    pub fn behind(self, hops: usize) -> usize {
        (self.rank + self.world_size - hops % self.world_size) % self.world_size
    }

    pub fn next(self) -> usize {
        self.behind(self.world_size - 1)
    }
}

/// What a rank sends to the next one while it receives from the one before. If both are the same
/// elements, each is sent first.
pub struct Hop {
    pub send: Range<usize>,
    pub receive: Range<usize>,
    pub arrival: Arrival,
    /// Whether it sends what the last hop received, each element as soon as it has come.
    pub forwards: bool,
}

/// How far one direction has come.
struct Cursor {
    index: usize,
    hop: Hop,
    /// The elements of this hop that are still to move.
    left: Range<usize>,
}

impl Cursor {
    fn new(first: Hop, side: fn(&Hop) -> Range<usize>) -> Self {
        Self { index: 0, left: side(&first), hop: first }
    }

    /// Moves to the next hop that has elements left, or else to number `hops`.
    fn settle(&mut self, hops: usize, hop: impl Fn(usize) -> Hop, side: fn(&Hop) -> Range<usize>) {
        while self.left.is_empty() && self.index < hops {
            self.index += 1;
            if self.index < hops {
                self.hop = hop(self.index);
                self.left = side(&self.hop);
            }
        }
    }

    /// What is left, as far as `leader` has passed it in its hop number `index`.
    fn following(&self, leader: &Self, index: usize) -> Range<usize> {
        let end = match leader.index.cmp(&index) {
            std::cmp::Ordering::Less => self.left.start,
            std::cmp::Ordering::Equal => leader.left.start,
            std::cmp::Ordering::Greater => self.left.end,
        };
        self.left.start..end
    }

    fn sendable(&self, incoming: &Self, is_awaited: bool) -> Range<usize> {
        if self.hop.forwards && !self.left.is_empty() {
            self.following(incoming, self.index - 1)
        } else if is_awaited && self.hop.send == self.hop.receive && self.index == incoming.index {
            self.left.start..(incoming.left.start + LEAD).clamp(self.left.start, self.left.end)
        } else {
            self.left.clone()
        }
    }

    fn receivable(&self, outgoing: &Self) -> Range<usize> {
        if self.hop.send == self.hop.receive && !self.left.is_empty() {
            self.following(outgoing, self.index)
        } else {
            self.left.clone()
        }
    }
}

pub struct Links {
    pub position: Position,
    /// Set while the rank has nothing else to do, so that spinning takes no time from its work.
    pub is_awaited: Arc<AtomicBool>,
    inlet: Box<dyn Inlet>,
    outlet: Box<dyn Outlet>,
    spin: Spin,
    silence_deadline: Duration,
    abort: Abort,
    bytes_moved: Arc<AtomicU64>,
}

impl Links {
    pub fn new(inlet: Box<dyn Inlet>, outlet: Box<dyn Outlet>, options: &RingOptions<'_>) -> Self {
        Self {
            position: Position { rank: options.rank, world_size: options.world_size },
            is_awaited: Arc::default(),
            inlet,
            outlet,
            spin: Spin::default(),
            silence_deadline: options.silence_deadline,
            abort: options.abort.clone(),
            bytes_moved: options.bytes_moved.clone(),
        }
    }

    pub fn sockets(&self) -> io::Result<[OwnedFd; 2]> {
        Ok([self.inlet.socket().try_clone_to_owned()?, self.outlet.socket().try_clone_to_owned()?])
    }

    /// Makes hops number `0..hops` over `values`. Either direction runs ahead as far as it can.
    pub fn run(
        &mut self,
        values: &mut [f32],
        format: Format,
        hops: usize,
        hop: impl Fn(usize) -> Hop,
    ) -> Result<()> {
        let previous = Unreachable(self.position.behind(1));
        let next = Unreachable(self.position.next());
        let sent = |hop: &Hop| hop.send.clone();
        let received = |hop: &Hop| hop.receive.clone();
        let mut outgoing = Cursor::new(hop(0), sent);
        let mut incoming = Cursor::new(hop(0), received);
        loop {
            self.abort.check()?;
            outgoing.settle(hops, &hop, sent);
            incoming.settle(hops, &hop, received);
            let mut moved = 0;
            let is_flushed = self.outlet.flush().context(next)?;
            if is_flushed && outgoing.index == hops && incoming.index == hops {
                return Ok(());
            }
            let is_awaited = self.is_awaited.load(Ordering::Relaxed);
            let sendable = &mut values[outgoing.sendable(&incoming, is_awaited)];
            let wants_to_send = !is_flushed || !sendable.is_empty();
            if is_flushed && !sendable.is_empty() {
                moved = self.outlet.send(sendable, format).context(next)?;
                outgoing.left.start += moved;
            }
            let receivable = &mut values[incoming.receivable(&outgoing)];
            if !receivable.is_empty() {
                let arrived = self.inlet.receive(receivable, format, incoming.hop.arrival);
                let count = arrived.context(previous)?;
                incoming.left.start += count;
                moved += count;
            }
            if moved > 0 {
                self.bytes_moved.fetch_add((moved * format.bytes()) as u64, Ordering::Relaxed);
                self.spin.note_progress();
            } else if !(is_awaited && self.spin.goes_on()) {
                self.sleep(wants_to_send, !receivable.is_empty())?;
            }
        }
    }

    fn sleep(&mut self, wants_to_send: bool, wants_to_receive: bool) -> Result<()> {
        let previous = Unreachable(self.position.behind(1));
        let next = Unreachable(self.position.next());
        let ends: [(_, &mut dyn End, _); 2] = [
            (wants_to_send, &mut *self.outlet, next),
            (wants_to_receive, &mut *self.inlet, previous),
        ];
        let mut sockets = Vec::with_capacity(2);
        for (_, end, neighbour) in ends.into_iter().filter(|(is_wanted, ..)| *is_wanted) {
            let Some(events) = end.before_sleep().context(neighbour)? else { return Ok(()) };
            sockets.push(PollFd::from_borrowed_fd(end.socket(), events));
        }
        if await_ready(&mut sockets, self.silence_deadline, &self.abort)? {
            return Ok(());
        }
        Err(silent(if wants_to_receive { previous } else { next }, self.silence_deadline))
    }
}

pub fn silent(neighbour: Unreachable, waited: Duration) -> anyhow::Error {
    anyhow!("it has been silent for {waited:?}").context(neighbour)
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
    let started = Instant::now();
    let turn = Timespec::try_from(ABORT_POLL)?;
    while started.elapsed() < patience {
        abort.check()?;
        if rustix::io::retry_on_intr(|| poll(sockets, Some(&turn)))? > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}
