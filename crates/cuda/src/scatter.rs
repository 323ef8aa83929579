//! Adding rows to a table.

use anyhow::Result;
use coord_compute::Element;
use coord_compute::ops::ScatterAddRows;
use coord_nvidia::{Argument, Span};

use super::CudaBackend;
use super::launch::{THREADS, WARP, WARPS, warp_columns, word_pair};
use super::scratch::take;

/// As in scatter.cu.
const PIECE: usize = 64;
const SEARCHERS: usize = 8;

/// The words of two lists of keys, and those of what the pieces carry.
pub(super) fn room(rows: usize, width: usize) -> [usize; 2] {
    [4 * rows, rows.div_ceil(PIECE) * width]
}

pub(super) fn add(gpu: &CudaBackend, op: ScatterAddRows<'_>) -> Result<()> {
    let (rows, width) = (op.validate()?, op.width);
    let (scratch, [keys, carried]) = (gpu.scratch()?, room(rows, width));
    let sorted = sort(gpu, gpu.words(op.indices)?, take(&scratch.values, keys)?)?;
    let carried = take(&scratch.partial_sums, carried)?;

    let holds_floats = op.table.element() == Element::Word;
    let target = if holds_floats { gpu.words(op.table)? } else { gpu.real(op.table)? };
    let shape = word_pair(target.len() / width, width);
    let table = Argument([target.address(), shape, holds_floats.into()]);
    let input = gpu.real(op.input)?;
    let wide = gpu.wide(width, &[Some(input), Some(target)]);
    let blocks = rows.div_ceil(PIECE * WARPS);
    launch!(gpu, c"scatter_pieces", [blocks, width.div_ceil(warp_columns(wide)), 1];
        input, sorted, rows, table, carried, wide, gpu.fault.span())?;
    launch!(gpu, c"scatter_carried", [blocks, width.div_ceil(WARP), 1];
        sorted, rows, table, carried)
}

/// Returns the half of `room` that holds the rows' keys in order.
fn sort(gpu: &CudaBackend, indices: Span, room: Span) -> Result<Span> {
    let rows = indices.len();
    let (runs, sorted) = (room.slice(0..2 * rows)?, room.slice(2 * rows..4 * rows)?);
    launch!(gpu, c"sort_runs", [rows.div_ceil(THREADS), 1, 1]; indices, runs, rows)?;
    launch!(gpu, c"merge_runs", [(rows * SEARCHERS).div_ceil(THREADS), 1, 1]; runs, sorted, rows)?;
    Ok(sorted)
}
