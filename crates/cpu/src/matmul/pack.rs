//! Copies operands into panels: a few columns wide, with their rows one after another, which is
//! the order in which a tile reads them.

use coord_compute::ops::Store;

use super::tile::{TILE_ROWS, tile_columns};
use crate::matrix::{Matrix, MatrixMut, ranges};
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

/// A packed left operand.
#[derive(Clone, Copy)]
pub struct Strips<'a> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
}

impl<'a> Strips<'a> {
    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = Matrix<'a>> {
        let Self { data, rows, columns } = self;
        (0..rows.div_ceil(TILE_ROWS)).map(move |strip| Matrix {
            data: &data[strip * TILE_ROWS * columns..],
            rows: TILE_ROWS.min(rows - strip * TILE_ROWS),
            columns,
            row_stride: 1,
            column_stride: TILE_ROWS,
        })
    }
}

/// Packs a matrix whose columns are contiguous.
pub fn left<'a>(simd: impl Simd, matrix: Matrix<'_>, panels: &'a mut [f32]) -> Strips<'a> {
    let len = matrix.columns * matrix.rows.next_multiple_of(TILE_ROWS);
    let to = &mut panels[..len];
    simd.vectorize(
        #[inline(always)]
        move || copy(simd, matrix.transposed(), TILE_ROWS, to),
    );
    Strips { data: &panels[..len], rows: matrix.rows, columns: matrix.columns }
}

/// Closes the gaps between rows, which would crowd them into a few sets of the cache.
#[inline(always)]
pub fn rows<'a>(simd: impl Simd, matrix: Matrix<'_>, buffer: &'a mut [f32]) -> Matrix<'a> {
    let buffer = &mut buffer[..matrix.rows * matrix.columns];
    for (row, to) in buffer.chunks_exact_mut(matrix.columns).enumerate() {
        simd.prefetch_after(matrix.row(row), LOOKAHEAD * matrix.row_stride);
        to.copy_from_slice(matrix.row(row));
    }
    Matrix::new(buffer, matrix.columns)
}

/// The reverse of [`right`], for panels of `height` rows. It multiplies by `factor` on the way.
#[inline(always)]
pub fn unpack<S: Simd>(
    simd: S,
    panels: &[f32],
    height: usize,
    factor: f32,
    mut output: MatrixMut<'_>,
    store: Store,
) {
    let width = tile_columns::<S>();
    let ahead = LOOKAHEAD * output.stride();
    for row in 0..output.rows().len() {
        let to = output.row(row);
        simd.prefetch_after(to, ahead);
        let whole = to.len() / width;
        let from = |panel: usize| &panels[(panel * height + row) * width..];
        let mut runs = to.chunks_exact_mut(width);
        for (panel, to) in runs.by_ref().enumerate() {
            put(simd, &from(panel)[..width], factor, to, store);
        }
        let rest = runs.into_remainder();
        if !rest.is_empty() {
            put(simd, from(whole), factor, rest, store);
        }
    }
}

/// As [`unpack`], for one panel whose columns become the rows of `output`.
#[inline(always)]
pub fn unpack_transposed<S: Simd>(
    simd: S,
    panel: &[f32],
    spare: &mut [f32],
    factor: f32,
    output: MatrixMut<'_>,
    store: Store,
) {
    let width = tile_columns::<S>();
    let panels = right(simd, Matrix::new(panel, width).transposed(), spare);
    unpack(simd, panels, width, factor, output, store);
}

#[inline(always)]
fn put(simd: impl Simd, from: &[f32], factor: f32, to: &mut [f32], store: Store) {
    let elements = to.iter_mut().zip(from);
    match store {
        Store::Overwrite => elements.for_each(|(to, from)| *to = from * factor),
        Store::Add => elements.for_each(|(to, &from)| *to = simd.fma(from, factor, *to)),
    }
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
