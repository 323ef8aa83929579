//! The memory of a model's activations and their gradients. It is laid out while the model is
//! built, and allocated once.

use anyhow::Result;
use coord_compute::{Backend, Buffer, Element};
use coord_job::Precision;

use crate::layout::ALIGNMENT;

#[derive(Clone, Copy)]
enum Region {
    Activations,
    /// Activations that several recomputed stretches keep there in turn.
    Shared,
    /// Of 32 bits in every precision.
    Words,
}

/// A part of the arena that holds up to `rows` rows.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    region: Region,
    offset: usize,
    pub rows: usize,
    pub width: usize,
}

impl Matrix {
    /// The start of the same memory, in another shape.
    pub fn reshaped(self, rows: usize, width: usize) -> Self {
        Self { rows, width, ..self }
    }
}

/// The elements in each region of an [`Arena`].
#[derive(Clone, Copy, Default)]
pub struct ArenaLayout {
    activations: usize,
    shared: usize,
    words: usize,
    /// While matrices go to the shared region: where the next one starts.
    shared_end: Option<usize>,
}

impl ArenaLayout {
    pub fn bytes(self, precision: Precision) -> u64 {
        ((self.activations + self.shared) * Element::from(precision).bytes()
            + self.words * size_of::<u32>()) as u64
    }

    /// Adds a matrix of activations or their gradients, in the compute type.
    pub(crate) fn matrix(&mut self, rows: usize, width: usize) -> Matrix {
        match &mut self.shared_end {
            Some(end) => append(Region::Shared, end, rows, width),
            None => append(Region::Activations, &mut self.activations, rows, width),
        }
    }

    /// Adds a matrix of `f32` statistics or `u32` indices.
    pub(crate) fn words(&mut self, rows: usize, width: usize) -> Matrix {
        append(Region::Words, &mut self.words, rows, width)
    }

    /// Until [`Self::end_sharing`], matrices reuse the memory of those of earlier such stretches.
    pub(crate) fn begin_sharing(&mut self) {
        self.shared_end = Some(0);
    }

    pub(crate) fn end_sharing(&mut self) {
        self.shared = self.shared.max(self.shared_end.take().unwrap_or(0));
    }
}

fn append(region: Region, end: &mut usize, rows: usize, width: usize) -> Matrix {
    let offset = *end;
    *end += (rows * width).next_multiple_of(ALIGNMENT);
    Matrix { region, offset, rows, width }
}

pub struct Arena {
    activations: Buffer,
    shared: Buffer,
    words: Buffer,
}

impl Arena {
    pub fn allocate(backend: &mut dyn Backend, layout: ArenaLayout) -> Result<Self> {
        let end = layout.activations + layout.shared;
        let both = backend.allocate_as(backend.compute_type(), end)?;
        Ok(Self {
            activations: both.prefix(layout.activations),
            shared: both.slice(layout.activations..end),
            words: backend.allocate(layout.words)?,
        })
    }

    /// The first `count` rows of `matrix`.
    pub(crate) fn rows(&self, matrix: Matrix, count: usize) -> Buffer {
        assert!(count <= matrix.rows, "{count} rows do not fit a matrix of {}", matrix.rows);
        let region = match matrix.region {
            Region::Activations => &self.activations,
            Region::Shared => &self.shared,
            Region::Words => &self.words,
        };
        region.slice(matrix.offset..matrix.offset + count * matrix.width)
    }
}
