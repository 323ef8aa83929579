//! Handles to memory that a backend owns.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// One allocation of a backend.
pub trait Storage: Any + Send + Sync {}

/// A range of four-byte elements in an allocation: `f32`, or `u32` where an operation says so.
/// Cloning and slicing share the memory and allocate nothing.
#[derive(Clone)]
pub struct Buffer {
    storage: Arc<dyn Storage>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// The whole of `storage`, which holds `len` elements.
    pub fn new(storage: impl Storage, len: usize) -> Self {
        Self { storage: Arc::new(storage), offset: 0, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// # Panics
    /// If the range leaves this buffer.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "range {range:?} leaves a buffer of {} elements",
            self.len
        );
        Self { storage: self.storage.clone(), offset: self.offset + range.start, len: range.len() }
    }

    /// The first `len` elements.
    pub fn prefix(&self, len: usize) -> Self {
        self.slice(0..len)
    }

    /// The allocation and this buffer's range in it, if the allocation is an `S`.
    pub fn storage<S: Storage>(&self) -> Option<(&S, Range<usize>)> {
        let storage: &dyn Any = &*self.storage;
        Some((storage.downcast_ref()?, self.offset..self.offset + self.len))
    }
}
