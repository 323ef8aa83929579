//! Matrix products. A block of the right operand is packed to stay in the second-level cache, and
//! strips of the left operand, which stay in the first, are multiplied with all of it.
//!
//! The order in which an element's terms are added depends only on their number, so the bits do
//! not change with the way the output is shared among threads.

mod pack;
mod tile;

use super::matrix::{Matrix, MatrixMut, even_size, ranges};
use super::scratch::{Scratch, Threads};
use super::simd::{LINE, Simd};
use crate::ops::Store;
use tile::{TILE_ROWS, tile_columns};

/// The terms of each sum in one block.
const DEPTH: usize = 256;
/// The columns of the right operand in one block, before rounding up to whole tiles.
const WIDTH: usize = 256;
/// The rows of the left operand that are packed at a time, where it needs packing.
const HEIGHT: usize = 16 * TILE_ROWS;
/// A transposed left operand that spans fewer elements than this is read where it lies.
const CACHED_SPAN: usize = 32 * 1024;
/// Fewer multiplications than this do not pay for waking a thread.
const TASK_WORK: usize = 1 << 21;
/// More tasks than threads even out the time that a thread loses to other programs.
const TASKS_PER_THREAD: usize = 4;

pub const PANELS_LEN: usize = DEPTH * (HEIGHT + WIDTH + LINE);

/// Is given each finished strip of the output while that is still in cache.
pub type Epilogue<'a> = &'a mut dyn FnMut(MatrixMut<'_>);

/// `left · right`, of which neither is empty.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Matrix<'a>,
    pub right: Matrix<'a>,
    pub store: Store,
}

impl<'a> Product<'a> {
    pub fn new(left: Matrix<'a>, right: Matrix<'a>, store: Store) -> Self {
        assert_eq!(left.columns, right.rows);
        Self { left, right, store }
    }

    /// The height and width of the parts of the output that threads take.
    pub fn task_shape<S: Simd>(&self, threads: &Threads) -> (usize, usize) {
        self.cut::<S>(fine_tasks(threads))
    }

    fn cut<S: Simd>(&self, wanted: usize) -> (usize, usize) {
        let (rows, columns) = (self.left.rows, self.right.columns);
        let wanted = wanted.min(rows * columns * self.left.columns / TASK_WORK);
        let (mut down, mut across) = (1, columns.div_ceil(WIDTH));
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

    pub fn compute(self, simd: impl Simd, panels: &mut Scratch, output: MatrixMut<'_>) {
        self.compute_then(simd, panels, output, &mut |_| {});
    }

    /// The rows and columns of the epilogue's strips count from the corner of `output`.
    pub fn compute_then<S: Simd>(
        self,
        simd: S,
        panels: &mut Scratch,
        mut output: MatrixMut<'_>,
        epilogue: Epilogue<'_>,
    ) {
        let Self { left, right, .. } = self;
        assert_eq!((output.rows().len(), output.columns().len()), (left.rows, right.columns));
        let (left_panels, right_panels) = panels.get().split_at_mut(DEPTH * HEIGHT);
        let width = WIDTH.next_multiple_of(tile_columns::<S>());
        for terms in ranges(left.columns, even_size(left.columns, DEPTH, 8)) {
            let store = if terms.start == 0 { self.store } else { Store::Add };
            let epilogue: Epilogue<'_> =
                if terms.end == left.columns { &mut *epilogue } else { &mut |_| {} };
            let (left, right) = (left.slice_columns(terms.clone()), right.slice_rows(terms));
            for output in output.reborrow().column_blocks(width) {
                let panels = pack::right(simd, right.slice_columns(output.columns()), right_panels);
                Block { simd, panels, store }.multiply(left, left_panels, output, epilogue);
            }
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

/// A packed block of the right operand.
struct Block<'a, S> {
    simd: S,
    panels: &'a [f32],
    store: Store,
}

impl<S: Simd> Block<'_, S> {
    fn multiply(
        &self,
        left: Matrix<'_>,
        left_panels: &mut [f32],
        output: MatrixMut<'_>,
        epilogue: Epilogue<'_>,
    ) {
        if left.column_stride * left.columns < CACHED_SPAN {
            for mut strip in output.row_blocks(TILE_ROWS) {
                self.multiply_strip(left.slice_rows(strip.rows()), strip.reborrow());
                epilogue(strip);
            }
            return;
        }
        for output in output.row_blocks(HEIGHT) {
            let strips = pack::left(self.simd, left.slice_rows(output.rows()), left_panels);
            for (left, mut strip) in strips.zip(output.row_blocks(TILE_ROWS)) {
                self.multiply_strip(left, strip.reborrow());
                epilogue(strip);
            }
        }
    }

    fn multiply_strip(&self, left: Matrix<'_>, mut output: MatrixMut<'_>) {
        let Self { simd, panels, store } = *self;
        simd.vectorize(
            #[inline(always)]
            move || {
                let width = tile_columns::<S>();
                let next_strip = left.data.as_ptr().wrapping_add(TILE_ROWS * left.row_stride);
                for (index, panel) in panels.chunks_exact(left.columns * width).enumerate() {
                    if left.column_stride == 1 {
                        for row in 0..TILE_ROWS {
                            for line in (0..width).step_by(LINE) {
                                let offset = row * left.row_stride + index * width + line;
                                simd.prefetch(next_strip.wrapping_add(offset));
                            }
                        }
                    }
                    tile::multiply(simd, left, panel, output.take_columns(width), store);
                }
            },
        );
    }
}
