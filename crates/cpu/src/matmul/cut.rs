//! How the output of a product is cut into the tasks that threads take.

use super::Product;
use super::block::WIDTH;
use super::tile::{TILE_ROWS, tile_columns};
use crate::simd::Simd;

/// Fewer multiplications than this do not pay for waking a thread.
const TASK_WORK: usize = 1 << 21;
/// Each task packs its own part of the right operand, which takes as long as this many more rows.
const PACKING_ROWS: usize = 20;
/// It also fetches its own part of the left, which takes as long as this many more columns.
const FETCHING_COLUMNS: usize = 6;
/// A thread that has lost time to another program ends later, by this share of a task.
const LATENESS: f32 = 0.1;

/// The height and width of the tasks with which `threads` should finish soonest.
pub fn task_shape<S: Simd>(product: &Product<'_>, threads: usize) -> (usize, usize) {
    let rows = product.left.rows;
    let columns = product.right.columns;
    let threads = threads.min((rows + PACKING_ROWS) * columns * product.left.columns / TASK_WORK);
    let fewest = columns.div_ceil(WIDTH);
    let shape = |down: usize, across: usize| {
        let height = rows.div_ceil(down).next_multiple_of(TILE_ROWS);
        (height, columns.div_ceil(across).next_multiple_of(tile_columns::<S>()))
    };
    if threads <= 1 {
        return shape(1, fewest);
    }
    let time = |(height, width): (usize, usize)| {
        let turns = (rows.div_ceil(height) * columns.div_ceil(width)).div_ceil(threads);
        let task = (height + PACKING_ROWS) * (width + FETCHING_COLUMNS);
        ((turns as f32 + LATENESS) * task as f32) as u64
    };
    let shapes = (0..=threads.ilog2() + 2).flat_map(|halvings| {
        (fewest..=fewest + 2 * threads).map(move |it| shape(1 << halvings, it))
    });
    shapes.min_by_key(|&shape| time(shape)).unwrap_or((rows, columns))
}
