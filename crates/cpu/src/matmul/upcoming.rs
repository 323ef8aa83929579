//! Prefetching. A few lines of the operands that come next are asked for before each tile, so that
//! memory works while the multipliers do. The addresses are only hints, and may lie anywhere.

use std::array::from_fn;

use super::tile::TILE_ROWS;
use crate::matrix::Matrix;
use crate::simd::{LINE, Simd};

/// The rows of a left operand that are packed at a time: three cache lines of each column.
pub const HEIGHT: usize = 3 * LINE;

/// What to ask for during one strip: `N` lines at a time, each of which moves on `steps` times.
#[derive(Clone, Copy)]
pub struct Upcoming<const N: usize> {
    lines: [*const f32; N],
    step: usize,
    steps: usize,
}

impl Upcoming<TILE_ROWS> {
    /// The strip after `strip`, if its rows are contiguous.
    #[inline(always)]
    pub fn next_strip(strip: Matrix<'_>) -> Self {
        Self {
            lines: from_fn(|row| at(strip, TILE_ROWS + row, 0)),
            step: LINE,
            steps: if strip.column_stride == 1 { strip.columns.div_ceil(LINE) } else { 0 },
        }
    }

    /// One strip's share of the [`HEIGHT`] rows after `block`, whose columns are contiguous.
    #[inline(always)]
    pub fn next_rows(block: Matrix<'_>, strip: usize) -> Self {
        const LINES: usize = HEIGHT / LINE;
        const COLUMNS: usize = TILE_ROWS / LINES;
        let steps = block.columns.div_ceil(COLUMNS * HEIGHT / TILE_ROWS);
        let first = strip * steps * COLUMNS;
        Self {
            lines: from_fn(|it| at(block, HEIGHT + it % LINES * LINE, first + it / LINES)),
            step: COLUMNS * block.column_stride,
            steps,
        }
    }
}

impl Upcoming<2> {
    /// One strip's share of the right operand's next block.
    #[inline(always)]
    pub fn share_of(block: Option<Matrix<'_>>, strip: usize) -> Self {
        let runs = block.map(|it| if it.column_stride == 1 { it } else { it.transposed() });
        match runs.filter(|runs| 2 * strip < runs.rows) {
            Some(runs) => Self {
                lines: from_fn(|run| at(runs, 2 * strip + run, 0)),
                step: LINE,
                steps: runs.columns.div_ceil(LINE),
            },
            None => Self { lines: [std::ptr::null(); 2], step: 0, steps: 0 },
        }
    }
}

impl<const N: usize> Upcoming<N> {
    /// Asks for the part that falls to one of a strip's `tiles`.
    #[inline(always)]
    pub fn prefetch(&self, simd: impl Simd, tile: usize, tiles: usize) {
        let mut step = tile;
        while step < self.steps {
            for line in self.lines {
                simd.prefetch(line.wrapping_add(step * self.step));
            }
            step += tiles;
        }
    }
}

#[inline(always)]
fn at(matrix: Matrix<'_>, row: usize, column: usize) -> *const f32 {
    matrix.data.as_ptr().wrapping_add(row * matrix.row_stride + column * matrix.column_stride)
}
