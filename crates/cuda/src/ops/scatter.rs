//! Adding rows to a table.

use coord_compute::Element;
use coord_compute::ops::ScatterAddRows;
use coord_nvidia::{Argument, Span};

use super::*;
use crate::launch::{THREADS, WARP, WARPS, warp_columns, word_pair};

/// As in scatter.cu.
const PIECE: usize = 64;
const SEARCHERS: usize = 8;

/// What the pieces carry, and two lists of keys.
fn words(rows: usize, width: usize) -> Words {
    Words { partial_sums: rows.div_ceil(PIECE) * width, values: 4 * rows }
}

impl Kernel for ScatterAddRows<'_> {
    const SOURCE: &'static str = source!("scatter.cu");

    fn scratch(sizing: &Sizing) -> Words {
        words(sizing.limits.rows, sizing.limits.width)
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let rows = self.indices.len();
        let width = self.width;
        let scratch = gpu.scratch()?;
        let words = words(rows, width);
        let sorted = sort(gpu, gpu.words(self.indices)?, take(scratch.values, words.values)?)?;
        let carried = take(scratch.partial_sums, words.partial_sums)?;

        let holds_floats = self.table.element() == Element::Word;
        let target = if holds_floats { gpu.words(self.table)? } else { gpu.tensor(self.table)? };
        let shape = word_pair(target.len() / width, width);
        let last = word_pair(holds_floats.into(), self.padding.unwrap_or(u32::MAX) as usize);
        let table = Argument([target.address(), shape, last]);
        let input = gpu.tensor(self.input)?;
        let wide = gpu.wide(width, &[Some(input), Some(target)]);
        let blocks = rows.div_ceil(PIECE * WARPS);
        let touched = target.slice(0..target.len().min(input.len()))?;
        launch!(gpu, c"scatter_pieces", [blocks, width.div_ceil(warp_columns(wide)), 1];
            input, sorted, rows, moving(2 * touched.bytes(), table), carried, packs(wide), gpu.fault)?;
        launch!(gpu, c"scatter_carried", [blocks, width.div_ceil(WARP), 1];
            sorted, rows, table, carried)
    }
}

/// Returns the half of `keys` that holds the rows' keys in order.
fn sort(gpu: &Gpu, indices: Span, keys: Span) -> Result<Span> {
    let rows = indices.len();
    let runs = keys.slice(0..2 * rows)?;
    let sorted = keys.slice(2 * rows..4 * rows)?;
    launch!(gpu, c"sort_runs", [rows.div_ceil(THREADS), 1, 1]; indices, runs, rows)?;
    launch!(gpu, c"merge_runs", [(rows * SEARCHERS).div_ceil(THREADS), 1, 1]; runs, sorted, rows)?;
    Ok(sorted)
}
