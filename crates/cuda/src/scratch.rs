//! The memory that operations work in. They run one after another, so they share it.

use anyhow::{Context, Result};
use coord_compute::Limits;
use coord_job::Precision;
use coord_nvidia::{Blas, Span};

/// Cards with fewer get as much memory, so that a plan made without the card is exact.
const PLANNED_MULTIPROCESSORS: usize = 256;

/// What the size of the scratch memory depends on.
pub struct Sizing {
    pub precision: Precision,
    pub multiprocessors: usize,
    pub limits: Limits,
}

impl Sizing {
    pub fn new(precision: Precision, multiprocessors: usize, limits: &Limits) -> Self {
        let multiprocessors = multiprocessors.max(PLANNED_MULTIPROCESSORS);
        Self { precision, multiprocessors, limits: *limits }
    }
}

/// The length of each part of a [`Scratch`].
#[derive(Clone, Copy, Default)]
pub struct Words {
    pub partial_sums: usize,
    pub values: usize,
}

impl Words {
    pub fn of_sums(partial_sums: usize) -> Self {
        Self { partial_sums, values: 0 }
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            partial_sums: self.partial_sums.max(other.partial_sums),
            values: self.values.max(other.values),
        }
    }

    /// With cuBLASLt's own.
    pub fn bytes(self) -> u64 {
        (4 * (self.partial_sums + self.values) + Blas::WORKSPACE_BYTES) as u64
    }
}

#[derive(Clone, Copy)]
pub struct Scratch {
    /// Those that it was sized for.
    pub limits: Limits,
    /// The first stage of a sum.
    pub partial_sums: Span,
    /// Logits, sorted indices, or what attention notes of each query.
    pub values: Span,
}

pub fn take(memory: Span, len: usize) -> Result<Span> {
    memory.slice(0..len).context("the shapes exceed the limits that were reserved")
}
