//! Buffers in host memory. Ranges are lent out under a run-time check, so that the ring's thread
//! can reduce one bucket of gradients while the backward pass writes the next.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;

use crate::{Buffer, Element, Storage, pages};

/// Elements in a cache line, to which allocations are aligned.
const LINE: usize = 16;

#[derive(Clone, PartialEq)]
struct Loan {
    range: Range<usize>,
    exclusive: bool,
}

pub struct HostStorage {
    /// Owns the memory, which is reached only through `first`.
    _memory: Vec<u32>,
    first: NonNull<u32>,
    len: usize,
    loans: Mutex<Vec<Loan>>,
}

// SAFETY: `first` points into `_memory`, and `lend` never lets a written range be shared.
unsafe impl Send for HostStorage {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostStorage {}

impl Storage for HostStorage {}

impl HostStorage {
    /// A zeroed buffer. Its pages take up memory only once they are written.
    pub fn allocate(len: usize) -> Result<Buffer> {
        let mut memory: Vec<u32> = pages::zeroed(len.saturating_add(LINE))?;
        let skip = memory.as_ptr().align_offset(LINE * size_of::<u32>());
        let first = NonNull::from(&mut memory[skip..]).cast();
        let loans = Mutex::new(Vec::with_capacity(32));
        Ok(Buffer::new(Self { _memory: memory, first, len, loans }, len))
    }

    fn loans(&self) -> MutexGuard<'_, Vec<Loan>> {
        self.loans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A range that is lent out until this is dropped.
struct Lent<'a, T> {
    storage: &'a HostStorage,
    loan: Loan,
    elements: NonNull<[T]>,
}

fn lend<T: Pod>(buffer: &Buffer, exclusive: bool) -> Result<Lent<'_, T>> {
    const { assert!(size_of::<T>() == size_of::<u32>()) };
    ensure!(buffer.element() == Element::Word, "host buffers hold 32-bit elements only");
    let (storage, range) =
        buffer.storage::<HostStorage>().context("the buffer is not in host memory")?;
    assert!(range.end <= storage.len);
    let mut loans = storage.loans();
    let clashes = |other: &Loan| {
        (exclusive || other.exclusive)
            && range.start.max(other.range.start) < range.end.min(other.range.end)
    };
    ensure!(!loans.iter().any(clashes), "elements {range:?} are written while in other use");
    // SAFETY: the range lies within the allocation, as asserted above.
    let start = unsafe { storage.first.add(range.start) };
    let elements = NonNull::slice_from_raw_parts(start.cast(), range.len());
    let loan = Loan { range, exclusive };
    loans.push(loan.clone());
    Ok(Lent { storage, loan, elements })
}

impl<T> Drop for Lent<'_, T> {
    fn drop(&mut self) {
        let mut loans = self.storage.loans();
        if let Some(index) = loans.iter().position(|loan| *loan == self.loan) {
            loans.swap_remove(index);
        }
    }
}

pub struct HostRead<'a, T>(Lent<'a, T>);
pub struct HostWrite<'a, T>(Lent<'a, T>);

impl Buffer {
    /// Fails if the buffer is on a device, or overlaps one that is being written.
    pub fn host_read<T: Pod>(&self) -> Result<HostRead<'_, T>> {
        lend(self, false).map(HostRead)
    }

    /// Fails if the buffer is on a device, or overlaps one that is being read or written.
    pub fn host_write<T: Pod>(&self) -> Result<HostWrite<'_, T>> {
        lend(self, true).map(HostWrite)
    }
}

impl<T> Deref for HostRead<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the loan keeps writers away, and any bits are a valid `Pod`.
        unsafe { self.0.elements.as_ref() }
    }
}

impl<T> Deref for HostWrite<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the loan is exclusive, and any bits are a valid `Pod`.
        unsafe { self.0.elements.as_ref() }
    }
}

impl<T> DerefMut for HostWrite<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the loan is exclusive, and `self` is borrowed mutably.
        unsafe { self.0.elements.as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_range_is_never_shared() {
        let buffer = HostStorage::allocate(8).unwrap();
        let left = buffer.slice(0..4);
        let middle = buffer.slice(3..5);
        let right = buffer.slice(4..8);
        let mut writing = left.host_write::<f32>().unwrap();
        writing[3] = 7.0;
        assert!(middle.host_read::<f32>().is_err());
        assert!(right.host_write::<f32>().is_ok());
        drop(writing);
        let reading = middle.host_read::<f32>().unwrap();
        assert_eq!(*reading, [7.0, 0.0]);
        assert!(buffer.host_read::<f32>().is_ok());
        assert!(right.host_write::<f32>().is_err());
    }
}
