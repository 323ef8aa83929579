//! Sums of columns, for the gradients of biases and gains.

use anyhow::Result;
use coord_nvidia::{Argument, Matrix, Span};

use crate::gpu::Gpu;
use crate::launch::{MOST_WARPS, WARP, WARPS, WIDE, Work, moving, packs, updated, warp_columns};
use crate::paths::Path;
use crate::scratch::take;

/// Blocks for each multiprocessor: all run at once, with enough loads in flight to fill the bus.
const RESIDENT_BLOCKS: usize = 8;
/// The fewest rows that are worth a block.
const ROWS_OF_A_BLOCK: usize = 4 * WARPS;
/// As in sums.cu.
const BATCHED_ROWS: usize = 16;

/// The first stage of a sum of columns: its grid, and the row that each `y` leaves.
pub struct FirstStage {
    pub grid: [usize; 3],
    pub partial: Matrix,
}

impl FirstStage {
    pub fn new(gpu: &Gpu, [rows, width]: [usize; 2], wide: bool) -> Result<Self> {
        let across = width.div_ceil(warp_columns(wide));
        let blocks = RESIDENT_BLOCKS * gpu.hardware.multiprocessors;
        let parts = (blocks / across).max(1).min(rows.div_ceil(ROWS_OF_A_BLOCK));
        let partial = take(gpu.scratch()?.partial_sums, parts * width)?;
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
    gpu: &Gpu,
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
    let kernel =
        if gpu.paths.has(Path::MergedSums) { c"batched_sum_columns" } else { c"sum_columns" };
    launch!(gpu, kernel, grid;
        moving(values.bytes(), values.span()), factors, partial.span(), rows, read, stride,
        factor_stride, packs(wide))?;
    add_partial_sums(gpu, partial.columns(0..width)?, &[sums])
}

/// Adds up a few rows of `f32`. Each row has a term for each of up to three `sums`, side by side.
pub fn add_partial_sums(gpu: &Gpu, partial: Matrix, sums: &[Span]) -> Result<()> {
    let rows = partial.shape()[0];
    let width = sums[0].len();
    let grid = |sums: usize| [width.div_ceil(WARP), sums, rows.min(1)];
    let waiting =
        |rows_at_once| Work { round_trips: rows.div_ceil(rows_at_once), ..Work::default() };
    if gpu.paths.has(Path::MergedSums) {
        let totals = Argument([0, 1, 2].map(|index| sums.get(index).map_or(0, |it| it.address())));
        return launch!(gpu, c"fused_partial_sums", grid(sums.len()), MOST_WARPS * WARP;
            moving(partial.bytes(), partial.span()), totals, rows, width, partial.stride();
            waiting(MOST_WARPS * BATCHED_ROWS));
    }
    sums.iter().enumerate().try_for_each(|(index, &sums)| {
        let partial = partial.columns(index * width..(index + 1) * width)?;
        launch!(gpu, c"add_partial_sums", grid(1);
            moving(partial.bytes(), partial.span()), updated(sums), rows, width, partial.stride();
            waiting(WARPS))
    })
}
