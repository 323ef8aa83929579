//! A link over TCP, which may cut a number in two.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd};

use super::coding::{Arrival, Format};
use super::links::{End, Inlet, Outlet, progress};

/// The most that one call moves: little enough to stay in cache.
const BYTES_AT_ONCE: usize = 512 << 10;
const PAGE: usize = 4 << 10;

/// The kernel's copies are several times slower on some processors if they are not aligned.
fn aligned(buffer: &mut [u8]) -> &mut [u8] {
    let skipped = buffer.as_ptr().addr().wrapping_neg() % PAGE;
    &mut buffer[skipped..][..BYTES_AT_ONCE]
}

pub struct TcpEnd {
    socket: TcpStream,
    events: PollFlags,
    buffer: Vec<u8>,
    /// Bytes that count as sent and have not left, or that have come and are not a whole number.
    held: Range<usize>,
}

impl TcpEnd {
    pub fn inlet(socket: TcpStream) -> Box<dyn Inlet> {
        Self::new(socket, PollFlags::IN)
    }

    pub fn outlet(socket: TcpStream) -> Box<dyn Outlet> {
        Self::new(socket, PollFlags::OUT)
    }

    fn new(socket: TcpStream, events: PollFlags) -> Box<Self> {
        Box::new(Self { socket, events, buffer: vec![0; PAGE + BYTES_AT_ONCE], held: 0..0 })
    }
}

impl End for TcpEnd {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn before_sleep(&mut self) -> io::Result<Option<PollFlags>> {
        Ok(Some(self.events))
    }
}

impl Outlet for TcpEnd {
    fn send(&mut self, values: &mut [f32], format: Format) -> io::Result<usize> {
        if format != Format::Exact {
            let count = format.encode(values, aligned(&mut self.buffer));
            self.held = 0..count * format.bytes();
            return self.flush().map(|_| count);
        }
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let written = progress(self.socket.write(&bytes[..bytes.len().min(BYTES_AT_ONCE)]))?;
        let rest_of_last = &bytes[written..written.next_multiple_of(format.bytes())];
        self.held = 0..rest_of_last.len();
        aligned(&mut self.buffer)[self.held.clone()].copy_from_slice(rest_of_last);
        Ok(written.div_ceil(format.bytes()))
    }

    fn flush(&mut self) -> io::Result<bool> {
        if !self.held.is_empty() {
            self.held.start +=
                progress(self.socket.write(&aligned(&mut self.buffer)[self.held.clone()]))?;
        }
        Ok(self.held.is_empty())
    }
}

impl Inlet for TcpEnd {
    fn receive(&mut self, values: &mut [f32], format: Format, how: Arrival) -> io::Result<usize> {
        let buffer = aligned(&mut self.buffer);
        let free = self.held.end..BYTES_AT_ONCE.min(values.len() * format.bytes());
        let filled = free.start + progress(self.socket.read(&mut buffer[free]))?;
        let count = format.decode(&buffer[..filled], how, values);
        let rest = count * format.bytes()..filled;
        self.held = 0..rest.len();
        buffer.copy_within(rest, 0);
        Ok(count)
    }
}

#[test]
fn numbers_that_arrive_a_byte_at_a_time_are_put_together() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    sender.set_nodelay(true).unwrap();
    let mut inlet = TcpEnd::inlet(listener.accept().unwrap().0);
    let mut sums = [1.0; 2];
    let mut done = 0;
    for byte in [0.3_f32, -7.1].map(f32::to_le_bytes).as_flattened() {
        sender.write_all(&[*byte]).unwrap();
        done += inlet.receive(&mut sums[done..], Format::Exact, Arrival::Add).unwrap();
    }
    assert_eq!((done, sums), (2, [1.0 + 0.3, 1.0 - 7.1]));
}
