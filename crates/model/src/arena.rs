//! The memory of a model's activations and their gradients. It is laid out while the model is
//! built, and allocated once.

use std::ops::Range;

use anyhow::Result;
use coord_compute::{Backend, Buffer, Element};
use coord_job::Precision;

use crate::layout::ALIGNMENT;

#[derive(Clone, Copy, PartialEq)]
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
#[derive(Clone, Default)]
pub struct ArenaLayout {
    matrices: Vec<Matrix>,
    activations: usize,
    shared: usize,
    words: usize,
    /// While matrices go to the shared region: where the next one starts.
    shared_end: Option<usize>,
}

impl ArenaLayout {
    pub fn bytes(&self, precision: Precision) -> u64 {
        ((self.activations + self.shared) * Element::from(precision).bytes()
            + self.words * size_of::<u32>()) as u64
    }

    /// Adds a matrix of activations or their gradients, in the compute type.
    pub(crate) fn matrix(&mut self, rows: usize, width: usize) -> Matrix {
        self.append(self.shared_end.map_or(Region::Activations, |_| Region::Shared), rows, width)
    }

    /// Adds a matrix of `f32` statistics or `u32` indices.
    pub(crate) fn words(&mut self, rows: usize, width: usize) -> Matrix {
        self.append(Region::Words, rows, width)
    }

    fn append(&mut self, region: Region, rows: usize, width: usize) -> Matrix {
        let end = match region {
            Region::Activations => &mut self.activations,
            Region::Shared => self.shared_end.get_or_insert(0),
            Region::Words => &mut self.words,
        };
        let matrix = Matrix { region, offset: *end, rows, width };
        *end += (rows * width).next_multiple_of(ALIGNMENT);
        self.matrices.push(matrix);
        matrix
    }

    /// Where the matrices of a region lie, if it begins at `start`.
    fn ranges(&self, region: Region, start: usize) -> Vec<Range<usize>> {
        let own = self.matrices.iter().filter(|it| it.region == region);
        own.map(|it| start + it.offset..start + it.offset + it.rows * it.width).collect()
    }

    /// Until [`Self::end_sharing`], matrices reuse the memory of those of earlier such stretches.
    pub(crate) fn begin_sharing(&mut self) {
        self.shared_end = Some(0);
    }

    pub(crate) fn end_sharing(&mut self) {
        self.shared = self.shared.max(self.shared_end.take().unwrap_or(0));
    }
}

pub struct Arena {
    activations: Buffer,
    shared: Buffer,
    words: Buffer,
}

impl Arena {
    pub fn allocate(backend: &mut dyn Backend, layout: &ArenaLayout) -> Result<Self> {
        let end = layout.activations + layout.shared;
        let matrices = [
            layout.ranges(Region::Activations, 0),
            layout.ranges(Region::Shared, layout.activations),
        ];
        let both = backend.allocate_matrices(backend.compute_type(), end, &matrices.concat())?;
        Ok(Self {
            activations: both.prefix(layout.activations),
            shared: both.slice(layout.activations..end),
            words: backend.allocate_matrices(
                Element::Word,
                layout.words,
                &layout.ranges(Region::Words, 0),
            )?,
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
