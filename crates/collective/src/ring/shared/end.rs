//! A link through shared memory. A socket beside it wakes a sleeping neighbour, and closes when the
//! neighbour dies.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::PollFlags;

use super::copier::Copier;
use super::slots::Slots;
use crate::ring::coding::{Arrival, Format};
use crate::ring::links::{End, Inlet, Outlet, progress};

pub struct SharedEnd {
    pub(super) slots: Slots,
    bell: UnixStream,
    copier: Copier,
}

impl SharedEnd {
    pub(super) fn new(slots: Slots, bell: UnixStream) -> Self {
        Self { slots, bell, copier: Copier::default() }
    }

    fn wake_neighbour(&mut self) {
        if self.slots.must_wake_other() {
            // A neighbour that has gone matters only once it is waited for.
            let _ = self.bell.write_all(&[0]);
        }
    }
}

impl End for SharedEnd {
    fn socket(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn before_sleep(&mut self) -> io::Result<Option<PollFlags>> {
        let old_rings = progress(self.bell.read(&mut [0; 64]));
        self.slots.ask_to_be_woken();
        // What a neighbour sent before it left still counts.
        if self.slots.is_ready() { Ok(None) } else { old_rings.map(|_| Some(PollFlags::IN)) }
    }
}

impl Outlet for SharedEnd {
    fn send(&mut self, values: &mut [f32], format: Format) -> io::Result<usize> {
        let mut count = 0;
        self.slots.fill(|slot| {
            count = match bytemuck::cast_slice(values).get(..slot.len()) {
                Some(bytes) if format == Format::Exact => {
                    self.copier.copy(bytes, slot);
                    slot.len() / format.bytes()
                }
                _ => format.encode(values, slot),
            };
            count * format.bytes()
        });
        if count > 0 {
            self.wake_neighbour();
        }
        Ok(count)
    }
}

impl Inlet for SharedEnd {
    fn receive(&mut self, values: &mut [f32], format: Format, how: Arrival) -> io::Result<usize> {
        let mut count = 0;
        self.slots.take(|bytes| {
            count = format.decode(bytes, how, values);
            count * format.bytes()
        });
        if count > 0 {
            self.wake_neighbour();
        }
        Ok(count)
    }
}
