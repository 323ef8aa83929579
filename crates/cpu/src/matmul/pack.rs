//! Copies operands into panels: a few columns wide, with their rows one after another, which is
//! the order in which a tile reads them.

use coord_compute::ops::Store;

use super::tile::{TILE_ROWS, tile_columns};
use crate::matrix::{Matrix, MatrixMut, ranges};
use crate::simd::Simd;

/// How many rows ahead of the copy memory is asked for.
const LOOKAHEAD: usize = 8;
/// How many rows share the work of finding their place in a panel.
const COPIED_TOGETHER: usize = 4;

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
        let at = |column: usize| (column / width * height + row) * width + column % width;
        let whole = to.len() - to.len() % S::LANES;
        for (index, to) in to.chunks_exact_mut(S::LANES).enumerate() {
            put(simd, &panels[at(index * S::LANES)..], factor, to, store);
        }
        for (column, to) in (whole..).zip(&mut to[whole..]) {
            let earlier = if store == Store::Add { *to } else { 0.0 };
            *to = simd.fma(panels[at(column)], factor, earlier);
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
fn put<S: Simd>(simd: S, from: &[f32], factor: f32, to: &mut [f32], store: Store) {
    let earlier = if store == Store::Add { simd.load(to) } else { simd.splat(0.0) };
    simd.store(simd.mul_add(simd.load(from), simd.splat(factor), earlier), to);
}

#[inline(always)]
fn copy(simd: impl Simd, matrix: Matrix<'_>, width: usize, panels: &mut [f32]) {
    let together = matrix.rows - matrix.rows % COPIED_TOGETHER;
    for first in (0..together).step_by(COPIED_TOGETHER) {
        copy_rows::<COPIED_TOGETHER>(simd, matrix, first, width, panels);
    }
    for row in together..matrix.rows {
        copy_rows::<1>(simd, matrix, row, width, panels);
    }
}

#[inline(always)]
fn copy_rows<const ROWS: usize>(
    simd: impl Simd,
    matrix: Matrix<'_>,
    first: usize,
    width: usize,
    panels: &mut [f32],
) {
    let mut rows = [&[][..]; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = matrix.row(first + index);
        simd.prefetch_after(row, LOOKAHEAD * matrix.row_stride);
    }
    let mut at = first * width;
    let whole = matrix.columns - matrix.columns % width;
    for column in (0..whole).step_by(width) {
        for (to, row) in panels[at..][..ROWS * width].chunks_exact_mut(width).zip(rows) {
            to.copy_from_slice(&row[column..][..width]);
        }
        at += matrix.rows * width;
    }
    if whole < matrix.columns {
        for (to, row) in panels[at..][..ROWS * width].chunks_exact_mut(width).zip(rows) {
            for (column, to) in (whole..).zip(to) {
                *to = row.get(column).copied().unwrap_or(0.0);
            }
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
