//! Handles to memory that a backend owns.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use coord_job::Precision;

/// One allocation of a backend.
pub trait Storage: Any + Send + Sync {}

/// What a [`Buffer`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// `f32`, or `u32` where an operation says so.
    Word,
    Bf16,
    F16,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::Word => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}

impl From<Precision> for Element {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::Word,
            Precision::Bf16 => Self::Bf16,
            Precision::Fp16 => Self::F16,
        }
    }
}

/// Whether an output replaces what its buffer holds or is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}

/// A range of elements in an allocation. Cloning and slicing share the memory and allocate nothing.
#[derive(Clone)]
pub struct Buffer {
    storage: Arc<dyn Storage>,
    element: Element,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// The whole of `storage`, which holds `len` words.
    pub fn new(storage: impl Storage, len: usize) -> Self {
        Self { storage: Arc::new(storage), element: Element::Word, offset: 0, len }
    }

    pub fn element(&self) -> Element {
        self.element
    }

    /// In elements.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.len * self.element.bytes()
    }

    /// # Panics
    /// If the range leaves this buffer.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "range {range:?} leaves a buffer of {} elements",
            self.len
        );
        Self { offset: self.offset + range.start, len: range.len(), ..self.clone() }
    }

    /// The first `len` elements.
    pub fn prefix(&self, len: usize) -> Self {
        self.slice(0..len)
    }

    /// The same bytes, seen as other elements. No value is converted.
    ///
    /// # Panics
    /// If either end falls within such an element.
    pub fn cast(&self, element: Element) -> Self {
        let start = self.offset * self.element.bytes();
        let size = element.bytes();
        assert!(start.is_multiple_of(size) && self.bytes().is_multiple_of(size));
        Self { element, offset: start / size, len: self.bytes() / size, ..self.clone() }
    }

    /// The allocation and this buffer's range in it, in this buffer's elements, if the allocation
    /// is an `S`.
    pub fn storage<S: Storage>(&self) -> Option<(&S, Range<usize>)> {
        let storage: &dyn Any = &*self.storage;
        Some((storage.downcast_ref()?, self.offset..self.offset + self.len))
    }
}
