//! Matrix products, and how they are shared among threads.
//!
//! The order in which an element's terms are added depends only on their number, so the bits do
//! not change with the way the output is shared among threads.

mod block;
mod multiplier;
pub mod pack;
pub mod packed;
mod pairs;
mod thin;
mod tile;

use coord_compute::ops::Store;

use super::Threads;
use super::matrix::{Matrix, MatrixMut};
use super::simd::Simd;
pub use block::Panels;
use block::WIDTH;
pub use multiplier::Products;
use multiplier::{Emulated, Plain};
pub use tile::{MOST_COLUMNS, TILE_ROWS, tile_columns};

/// Fewer multiplications than this do not pay for waking a thread.
const TASK_WORK: usize = 1 << 21;
/// Reading an operand from memory takes as long as multiplying it with this many rows.
const ROWS_PER_READ: usize = 32;
/// More tasks than threads even out the time that a thread loses to other programs.
const TASKS_PER_THREAD: usize = 4;

/// Is given each finished strip of the output while that is still in cache.
pub type Epilogue<'a> = &'a mut dyn FnMut(MatrixMut<'_>);

/// `left · right`, of which neither is empty.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub store: Store,
    /// Whether the whole product suits [`thin`]. Its parts keep this, and so their bits.
    is_thin: bool,
}

impl<'a> Product<'a> {
    pub fn new(left: Matrix<'a>, right: Matrix<'a>, store: Store) -> Self {
        assert_eq!(left.columns, right.rows);
        let is_thin =
            left.rows <= thin::MOST_ROWS && left.column_stride == 1 && right.row_stride == 1;
        Self { left, right, store, is_thin }
    }

    pub fn first_columns(self, count: usize) -> Self {
        Self { right: self.right.slice_columns(0..count), ..self }
    }

    /// The height and width of the parts of the output that threads take.
    pub fn task_shape<S: Simd>(&self, _: S, threads: &Threads) -> (usize, usize) {
        self.cut::<S>(fine_tasks(threads))
    }

    fn cut<S: Simd>(&self, wanted: usize) -> (usize, usize) {
        let rows = self.left.rows;
        let columns = self.right.columns;
        let work = rows.max(ROWS_PER_READ) * columns * self.left.columns;
        let wanted = wanted.min(work / TASK_WORK);
        let mut down = 1;
        let mut across = columns.div_ceil(WIDTH);
        // Each task packs its own right operand, so a cut between rows costs the more.
        while down * across < wanted {
            if rows / down > 2 * columns / across { down *= 2 } else { across *= 2 }
        }
        let height = rows.div_ceil(down).next_multiple_of(TILE_ROWS);
        (height, columns.div_ceil(across).next_multiple_of(tile_columns::<S>()))
    }

    /// The factors of one part of the output.
    pub fn part(self, output: &MatrixMut<'_>) -> Self {
        let left = self.left.slice_rows(output.rows());
        Self { left, right: self.right.slice_columns(output.columns()), ..self }
    }

    fn tasks<S: Simd>(
        self,
        wanted: usize,
        output: &mut [f32],
    ) -> impl Iterator<Item = (Self, MatrixMut<'_>)> {
        let tiles = MatrixMut::new(output, self.right.columns).tiles(self.cut::<S>(wanted));
        tiles.map(move |tile| (self.part(&tile), tile))
    }

    pub fn compute(self, simd: impl Simd, panels: &mut Panels, output: MatrixMut<'_>) {
        self.compute_then(simd, panels, output, &mut |_| {});
    }

    /// The rows and columns of the epilogue's strips count from the corner of `output`.
    pub fn compute_then<S: Simd>(
        self,
        simd: S,
        panels: &mut Panels,
        mut output: MatrixMut<'_>,
        epilogue: Epilogue<'_>,
    ) {
        let Self { left, right, .. } = self;
        assert_eq!((output.rows().len(), output.columns().len()), (left.rows, right.columns));
        match panels.products {
            Products::F32 if self.is_thin => {
                thin::compute(simd, self, output.reborrow());
                epilogue(output.reborrow());
            }
            Products::F32 => block::compute(Plain(simd), self, panels, output, epilogue),
            Products::EmulatedBf16 => {
                block::compute(Emulated(simd), self, panels, output, epilogue)
            }
            #[cfg(target_arch = "x86_64")]
            Products::NativeBf16(native) => block::compute(native, self, panels, output, epilogue),
        }
    }
}

fn fine_tasks(threads: &Threads) -> usize {
    if threads.threads() == 1 { 1 } else { threads.threads() * TASKS_PER_THREAD }
}

/// Computes two products into their outputs. The smaller output loses more by being cut up, so it
/// goes first in large tasks, and small tasks of the other even out the threads.
pub fn compute_pair<S: Simd>(
    simd: S,
    threads: &mut Threads,
    mut pair: [(Product<'_>, &mut [f32]); 2],
) {
    pair.sort_unstable_by_key(|(_, output)| output.len());
    let [(small, small_output), (large, large_output)] = pair;
    let tasks = (small.tasks::<S>(threads.threads(), small_output))
        .chain(large.tasks::<S>(fine_tasks(threads), large_output));
    threads.for_each(tasks, |workspace, (product, tile)| {
        product.compute(simd, &mut workspace.panels, tile);
    });
}
