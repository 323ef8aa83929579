//! Copies operands into panels: a few columns wide, with their rows one after another, which is
//! the order in which a tile reads them.

use super::tile::{TILE_ROWS, tile_columns};
use crate::matrix::{Matrix, ranges};
use crate::simd::Simd;

/// How many rows ahead of the copy memory is asked for.
const LOOKAHEAD: usize = 8;

/// The last panel is filled up with zeros.
pub fn right<'a, S: Simd>(simd: S, matrix: Matrix<'_>, panels: &'a mut [f32]) -> &'a [f32] {
    let len = matrix.rows * matrix.columns.next_multiple_of(tile_columns::<S>());
    let to = &mut panels[..len];
    simd.vectorize(
        #[inline(always)]
        move || {
            if matrix.column_stride == 1 {
                copy(simd, matrix, tile_columns::<S>(), to);
            } else {
                transpose(simd, matrix.transposed(), to);
            }
        },
    );
    &panels[..len]
}

/// Packs a matrix whose columns are contiguous, and returns its strips.
pub fn left<'a>(
    simd: impl Simd,
    matrix: Matrix<'_>,
    panels: &'a mut [f32],
) -> impl Iterator<Item = Matrix<'a>> {
    let len = matrix.columns * matrix.rows.next_multiple_of(TILE_ROWS);
    let to = &mut panels[..len];
    simd.vectorize(
        #[inline(always)]
        move || copy(simd, matrix.transposed(), TILE_ROWS, to),
    );
    let strips = panels[..len].chunks_exact(matrix.columns * TILE_ROWS);
    strips.map(|strip| Matrix::new(strip, TILE_ROWS).transposed())
}

#[inline(always)]
fn copy(simd: impl Simd, matrix: Matrix<'_>, width: usize, panels: &mut [f32]) {
    for row in 0..matrix.rows {
        simd.prefetch_after(matrix.row(row), LOOKAHEAD * matrix.row_stride);
        let runs = matrix.row(row).chunks_exact(width);
        let rest = runs.remainder();
        let mut at = row * width;
        for run in runs {
            panels[at..at + width].copy_from_slice(run);
            at += matrix.rows * width;
        }
        if !rest.is_empty() {
            panels[at..at + width].fill(0.0);
            panels[at..at + rest.len()].copy_from_slice(rest);
        }
    }
}

/// The rows of `source` become the columns of the panels.
#[inline(always)]
fn transpose<S: Simd>(simd: S, source: Matrix<'_>, panels: &mut [f32]) {
    let width = tile_columns::<S>();
    let depth = source.columns;
    for (rows, panel) in ranges(source.rows, width).zip(panels.chunks_exact_mut(depth * width)) {
        if rows.len() < width {
            panel.fill(0.0);
        }
        let source = source.slice_rows(rows);
        for rows in ranges(source.rows, 8) {
            let done = if rows.len() == 8 { depth - depth % 8 } else { 0 };
            if done > 0 {
                transpose_squares(simd, source.slice_rows(rows.clone()), panel, rows.start);
            }
            for row in rows {
                for term in done..depth {
                    panel[term * width + row] = source.row(row)[term];
                }
            }
        }
    }
}

/// Moves the whole squares in eight rows to the eight columns of `panel` from `column` on.
#[inline(always)]
fn transpose_squares<S: Simd>(simd: S, source: Matrix<'_>, panel: &mut [f32], column: usize) {
    let width = tile_columns::<S>();
    let rows: [&[[f32; 8]]; 8] = std::array::from_fn(|row| source.row(row).as_chunks().0);
    let ahead = source.data.as_ptr().wrapping_add(LOOKAHEAD * source.row_stride);
    for (index, to) in panel.chunks_exact_mut(8 * width).enumerate() {
        if index % 2 == 0 {
            for row in 0..8 {
                simd.prefetch(ahead.wrapping_add(row * source.row_stride + 8 * index));
            }
        }
        let square = simd.transpose(std::array::from_fn(|row| rows[row][index]));
        for (term, values) in square.iter().enumerate() {
            to[term * width + column..][..8].copy_from_slice(values);
        }
    }
}
