//! Sums of columns, for the gradients of biases and gains.

use anyhow::Result;
use coord_nvidia::{Matrix, Span};

use super::CudaBackend;
use super::launch::{WARP, WARPS, WIDE, warp_columns};
use super::scratch::take;

/// Blocks for each multiprocessor: all run at once, with enough loads in flight to fill the bus.
const RESIDENT_BLOCKS: usize = 8;
/// The fewest rows that are worth a block.
const ROWS_OF_A_BLOCK: usize = 4 * WARPS;

/// The first stage of a sum of columns: its grid, and the row that each `y` leaves.
pub struct FirstStage {
    pub grid: [usize; 3],
    pub partial: Matrix,
}

impl FirstStage {
    pub fn new(gpu: &CudaBackend, [rows, width]: [usize; 2], wide: bool) -> Result<Self> {
        let across = width.div_ceil(warp_columns(wide));
        let blocks = RESIDENT_BLOCKS * gpu.stream.device().multiprocessors();
        let parts = (blocks / across).max(1).min(rows.div_ceil(ROWS_OF_A_BLOCK));
        let partial = take(&gpu.scratch()?.partial_sums, parts * width)?;
        Ok(Self { grid: [across, parts, 1], partial: Matrix::new(partial, parts, width)? })
    }

    /// The most words that rows of up to `width` need.
    pub fn most_words(multiprocessors: usize, width: usize) -> usize {
        (RESIDENT_BLOCKS * multiprocessors * WARP * WIDE).max(width.next_multiple_of(WIDE))
    }
}

/// Adds to `sums` the sum of the rows of `values`, each element times its factor if there are any.
/// A row's last pack may be read whole, if the stride leaves space for it.
pub fn add_column_sums(
    gpu: &CudaBackend,
    values: Matrix,
    factors: Option<Matrix>,
    sums: Span,
) -> Result<()> {
    let [rows, width] = values.shape();
    let stride = values.stride();
    let factor_stride = factors.map_or(0, Matrix::stride);
    let factors = factors.map(Matrix::span);
    let wide = gpu.wide(stride, &[Some(values.span())]) && gpu.wide(factor_stride, &[factors]);
    let read = if wide { width.next_multiple_of(WIDE) } else { width };
    let FirstStage { grid, partial } = FirstStage::new(gpu, [rows, read], wide)?;
    launch!(gpu, c"sum_columns", grid;
        values.span(), factors, partial.span(), rows, read, stride, factor_stride, wide)?;
    add_partial_sums(gpu, partial.columns(0..width)?, sums)
}

/// Adds to `sums` the sum of a few rows of `f32`.
pub fn add_partial_sums(gpu: &CudaBackend, partial: Matrix, sums: Span) -> Result<()> {
    let [rows, width] = partial.shape();
    launch!(gpu, c"add_partial_sums", [width.div_ceil(WARP), rows.min(1), 1];
        partial.span(), sums, rows, width, partial.stride())
}
