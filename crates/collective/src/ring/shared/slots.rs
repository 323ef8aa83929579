//! A queue of slots in memory that two processes map: one fills them, the other empties them.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const SLOTS: u64 = 8;
const SLOT_BYTES: usize = 128 << 10;
pub const MAPPED_BYTES: usize = size_of::<Mapped>();

/// What one side writes lies on cache lines of its own.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Label {
    /// How many slots had been filled, once this one was.
    filled: AtomicU64,
    len: AtomicUsize,
}

#[repr(C)]
struct Control {
    labels: [Apart<Label>; SLOTS as usize],
    emptied: Apart<AtomicU64>,
    /// By [`Side`].
    is_asleep: [Apart<AtomicBool>; 2],
}

/// All zero is an empty queue.
#[repr(C)]
struct Mapped {
    control: Control,
    slots: [[u8; SLOT_BYTES]; SLOTS as usize],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Filling,
    Emptying,
}

pub struct Slots {
    mapped: NonNull<Mapped>,
    side: Side,
    /// The slots that this side is done with.
    done: u64,
    /// The bytes of the next slot that have been taken.
    taken: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Slots {}

impl Slots {
    /// `file` is new, cannot shrink, and is mapped once for each side.
    pub fn map(file: &OwnedFd, side: Side) -> io::Result<Self> {
        if rustix::fs::fstat(file)?.st_size as usize != MAPPED_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address, and the file is long enough.
        let start = unsafe { mmap(null_mut(), MAPPED_BYTES, access, MapFlags::SHARED, file, 0)? };
        let mapped = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { mapped, side, done: 0, taken: 0 })
    }

    /// Whether there is a slot for this side to work on.
    pub fn is_ready(&self) -> bool {
        match self.side {
            Side::Filling => self.done - self.control().emptied.0.load(SeqCst) < SLOTS,
            Side::Emptying => self.label().filled.load(SeqCst) > self.done,
        }
    }

    /// If a slot is free, has `write` fill it and say how many bytes it holds.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8]) -> usize) {
        if self.side == Side::Filling && self.is_ready() {
            // SAFETY: the other side has given the slot up, until its label changes below.
            let len = write(unsafe { &mut *self.slot() });
            self.label().len.store(len, Relaxed);
            self.label().filled.store(self.done + 1, SeqCst);
            self.done += 1;
        }
    }

    /// If a slot is full, shows `read` the rest of it, which says how many bytes it has taken.
    pub fn take(&mut self, read: impl FnOnce(&[u8]) -> usize) {
        if self.side == Side::Emptying && self.is_ready() {
            let len = self.label().len.load(Relaxed);
            // SAFETY: the other side has given the slot up, until `emptied` changes below.
            let slot = unsafe { &*self.slot() };
            self.taken += read(&slot[self.taken..len]);
            if self.taken == len {
                self.done += 1;
                self.taken = 0;
                self.control().emptied.0.store(self.done, SeqCst);
            }
        }
    }

    /// Unless [`Slots::is_ready`] holds after this, the other side will see the wish when it does.
    pub fn ask_to_be_woken(&self) {
        self.control().is_asleep[self.side as usize].0.store(true, SeqCst);
    }

    /// True once for each of the other side's wishes.
    pub fn must_wake_other(&self) -> bool {
        let is_asleep = &self.control().is_asleep[1 - self.side as usize].0;
        is_asleep.load(SeqCst) && is_asleep.swap(false, SeqCst)
    }

    fn control(&self) -> &Control {
        // SAFETY: it is mapped while `self` lives, and consists of atomics.
        unsafe { &(*self.mapped.as_ptr()).control }
    }

    fn label(&self) -> &Label {
        &self.control().labels[(self.done % SLOTS) as usize].0
    }

    fn slot(&self) -> *mut [u8; SLOT_BYTES] {
        // SAFETY: the place lies within the mapping, and is not touched here.
        unsafe { &raw mut (*self.mapped.as_ptr()).slots[(self.done % SLOTS) as usize] }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: it is the whole mapping, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.mapped.as_ptr().cast(), MAPPED_BYTES) };
    }
}
