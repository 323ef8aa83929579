//! The kernels' source, their grids, and their arguments.

use anyhow::{Context, Result};
use coord_cuda::{Argument, Matrix, Span};

use super::scratch::Scratch;
use super::{CudaBackend, locate};
use crate::{Buffer, Dropout};

macro_rules! source {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*)
    };
}

pub(super) const SOURCE: &str =
    source!("common.cu", "attention.cu", "linear.cu", "norm.cu", "optimizer.cu", "rows.cu");

/// As in common.cu.
pub(super) const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// The most blocks over a flat array. It is the same on every card, as the order of a sum must be.
pub(super) const FLAT_BLOCKS: usize = 2048;

/// `launch!(backend, name, grid; arguments…)`, in blocks of [`THREADS`].
macro_rules! launch {
    ($backend:expr, $kernel:literal, $grid:expr; $($argument:expr),*) => {{
        let threads = $crate::cuda::launch::THREADS as u32;
        $backend.kernels.launch(&$backend.stream, $kernel, $grid, threads, &[$($argument.into()),*])
    }};
}

pub(super) fn warp_per_row(rows: usize) -> [usize; 3] {
    [rows.div_ceil(WARPS), 1, 1]
}

pub(super) fn flat(len: usize) -> [usize; 3] {
    [len.div_ceil(4 * THREADS).min(FLAT_BLOCKS), 1, 1]
}

impl CudaBackend {
    pub(super) fn span(&self, buffer: &Buffer) -> Result<Span> {
        locate(buffer, self.stream.device())
    }

    pub(super) fn matrix(&self, buffer: &Buffer, shape: [usize; 2]) -> Result<Matrix> {
        Matrix::new(self.span(buffer)?, shape[0], shape[1])
    }

    /// `struct Dropout` of common.cu.
    pub(super) fn masks(&self, dropout: Option<Dropout<'_>>) -> Result<Argument> {
        let Some(dropout) = dropout else { return Ok(Argument::default()) };
        let origins = self.span(dropout.origins)?;
        let last = u64::from(dropout.scale().to_bits()) << 32 | u64::from(dropout.threshold());
        Ok(Argument([dropout.key, origins.address(), last]))
    }

    pub(super) fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().context("no memory has been reserved")
    }
}
