//! The kernels' source, their grids, and their arguments.

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use coord_compute::{Buffer, Dropout};
use coord_job::Precision;
use coord_nvidia::{Argument, Block, Matrix, Span};

use super::scratch::Scratch;
use super::{CudaBackend, locate};

/// The text of files in `kernels/`, with their names for the compiler's messages.
macro_rules! source {
    ($($file:literal),*) => {
        concat!($(
            "#line 1 \"", $file, "\"\n",
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/", $file))
        ),*)
    };
}

/// What any operation's kernels may use.
const SHARED: &str = source!("ptx.cuh", "common.cu", "numbers.cu", "sums.cu", "runs.cu");

/// All the kernels, as one file.
pub(crate) fn program(precision: Precision, operations: &[&str]) -> String {
    let name = match precision {
        Precision::F32 => "F32",
        Precision::Bf16 => "BF16",
        Precision::Fp16 => "F16",
    };
    format!("#define PRECISION {name}\n{SHARED}{}", operations.concat())
}

/// As in common.cu.
pub(crate) const THREADS: usize = 128;
pub(crate) const WARP: usize = 32;
pub(crate) const WARPS: usize = THREADS / WARP;
/// As in numbers.cu: the elements of a pack.
pub(crate) const WIDE: usize = 8;

/// The most blocks over a flat array. It is the same on every card, as the order of a sum must be.
pub(crate) const FLAT_BLOCKS: usize = 2048;

/// `launch!(backend, name, grid; arguments…)`, in blocks of [`THREADS`] unless another count
/// follows the grid.
macro_rules! launch {
    ($backend:expr, $kernel:expr, $grid:expr; $($argument:expr),*) => {
        launch!($backend, $kernel, $grid, $crate::launch::THREADS; $($argument),*)
    };
    ($backend:expr, $kernel:expr, $grid:expr, $threads:expr; $($argument:expr),*) => {{
        let block = coord_nvidia::Block { threads: $threads, shared_bytes: 0 };
        $backend.launch($kernel, $grid, block, &[$($argument.into()),*])
    }};
}

pub(crate) fn warp_per_row(rows: usize) -> [usize; 3] {
    [rows.div_ceil(WARPS), 1, 1]
}

pub(crate) fn flat(len: usize) -> [usize; 3] {
    [len.div_ceil(4 * THREADS).min(FLAT_BLOCKS), 1, 1]
}

/// The grid of `each_run` in runs.cu.
pub(crate) fn in_runs(len: usize, most_blocks: usize) -> [usize; 3] {
    [len.div_ceil(WIDE * THREADS).min(most_blocks), 1, 1]
}

/// The columns that a warp covers with one pack in each lane.
pub(crate) fn warp_columns(wide: bool) -> usize {
    if wide { WARP * WIDE } else { WARP }
}

/// Two 32-bit fields of a kernel's struct, in their order there.
pub(crate) fn word_pair(first: usize, second: usize) -> u64 {
    u64::from(first as u32) | (second as u64) << 32
}

/// Whether every row of `width` elements in these spans starts on 16 bytes.
pub(crate) fn in_packs(width: usize, spans: &[Option<Span>]) -> bool {
    width.is_multiple_of(WIDE) && spans.iter().flatten().all(|span| span.alignment() >= 16)
}

impl CudaBackend {
    pub(crate) fn launch(
        &self,
        kernel: &'static CStr,
        grid: [usize; 3],
        block: Block,
        arguments: &[Argument],
    ) -> Result<()> {
        self.timed(kernel.to_str()?, || {
            self.kernels.launch(&self.stream, kernel, grid, block, arguments)
        })
    }

    pub(crate) fn timed<T>(&self, name: &'static str, work: impl Fn() -> Result<T>) -> Result<T> {
        match &self.timer {
            Some(timer) => timer.borrow_mut().time(name, work),
            None => work(),
        }
    }

    pub(crate) fn span(&self, buffer: &Buffer) -> Result<Span> {
        locate(buffer, self.stream.device())
    }

    /// A buffer in the backend's compute type.
    pub(crate) fn tensor(&self, buffer: &Buffer) -> Result<Span> {
        self.span_of(self.precision, buffer)
    }

    /// A buffer of `f32` or `u32`.
    pub(crate) fn words(&self, buffer: &Buffer) -> Result<Span> {
        self.span_of(Precision::F32, buffer)
    }

    fn span_of(&self, format: Precision, buffer: &Buffer) -> Result<Span> {
        let span = self.span(buffer)?;
        ensure!(span.format() == format, "a buffer holds {}, not {format}", span.format());
        Ok(span)
    }

    pub(crate) fn optional_tensor(&self, buffer: Option<&Buffer>) -> Result<Option<Span>> {
        buffer.map(|buffer| self.tensor(buffer)).transpose()
    }

    pub(crate) fn optional_words(&self, buffer: Option<&Buffer>) -> Result<Option<Span>> {
        buffer.map(|buffer| self.words(buffer)).transpose()
    }

    pub(crate) fn matrix(&self, buffer: &Buffer, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        Matrix::new(self.tensor(buffer)?, rows, columns)
    }

    /// Whether a kernel is to move these rows 16 bytes at a time.
    pub(crate) fn wide(&self, width: usize, spans: &[Option<Span>]) -> bool {
        self.paths.packs && in_packs(width, spans)
    }

    /// `struct Dropout` of common.cu.
    pub(crate) fn masks(&self, dropout: Option<Dropout<'_>>) -> Result<Argument> {
        let Some(dropout) = dropout else { return Ok(Argument::default()) };
        let last = word_pair(dropout.threshold() as usize, dropout.scale().to_bits() as usize);
        Ok(Argument([dropout.key, self.words(dropout.origins)?.address(), last]))
    }

    pub(crate) fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().context("no memory has been reserved")
    }
}
