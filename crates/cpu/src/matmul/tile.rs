//! The innermost loop of a matrix product, whose sums stay in registers.
#![allow(unsafe_code)]

use coord_compute::ops::Store;

use super::multiplier::{Multiplier, Vector};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{LINE, Simd};

pub const TILE_ROWS: usize = 6;
/// The most that [`Simd::TILE_VECTORS`] may be. The compiler drops the vectors that go unused.
pub const MOST_VECTORS: usize = 4;
/// The width of the widest tile of any instruction set.
pub const MOST_COLUMNS: usize = MOST_VECTORS * LINE;

type Sums<M, const ROWS: usize> = [[Vector<M>; MOST_VECTORS]; ROWS];

pub const fn tile_columns<S: Simd>() -> usize {
    S::TILE_VECTORS * S::LANES
}

/// Multiplies up to [`TILE_ROWS`] rows with one packed panel.
#[inline(always)]
pub fn multiply<M: Multiplier>(
    multiplier: M,
    left: Matrix<'_>,
    panel: &[f32],
    mut output: MatrixMut<'_>,
    store: Store,
) {
    let simd = multiplier.simd();
    let rows = output.rows().len();
    let width = tile_columns::<M::Simd>();
    for row in 0..rows {
        for line in (0..width).step_by(LINE) {
            simd.prefetch(output.row(row).as_ptr().wrapping_add(line));
        }
    }
    // Unrolling pays only with a constant stride; otherwise the addresses outnumber the registers.
    let mut sums = match left.column_stride {
        1 => sum_terms::<M, TILE_ROWS, 4>(
            multiplier,
            Matrix { column_stride: 1, ..left },
            panel,
            width,
        ),
        TILE_ROWS => sum_terms::<M, TILE_ROWS, 4>(
            multiplier,
            Matrix { column_stride: TILE_ROWS, ..left },
            panel,
            width,
        ),
        _ => sum_terms::<M, TILE_ROWS, 1>(multiplier, left, panel, width),
    };
    if rows == TILE_ROWS && output.columns().len() == width {
        // All loads come first. One would wait for a store that lies a multiple of 4 KiB away.
        if store == Store::Add {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums[..M::Simd::TILE_VECTORS].iter_mut().enumerate() {
                    *sum = simd.add(simd.load(&output.row(row)[vector * M::Simd::LANES..]), *sum);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            store_row(simd, sums, output.row(row), Store::Overwrite);
        }
        return;
    }
    let mut spilled = [[0.0; MOST_COLUMNS]; TILE_ROWS];
    for (row, sums) in sums.into_iter().enumerate() {
        store_row(simd, sums, &mut spilled[row], Store::Overwrite);
    }
    for (row, sums) in spilled[..rows].iter().enumerate() {
        for (element, sum) in output.row(row).iter_mut().zip(sums) {
            *element = if store == Store::Add { *element + sum } else { *sum };
        }
    }
}

#[inline(always)]
pub fn store_row<S: Simd>(simd: S, sums: [S::Vector; MOST_VECTORS], row: &mut [f32], store: Store) {
    for (vector, &sum) in sums[..S::TILE_VECTORS].iter().enumerate() {
        let to = &mut row[vector * S::LANES..];
        simd.store(if store == Store::Add { simd.add(simd.load(to), sum) } else { sum }, to);
    }
}

/// The rows of `panel` start `stride` elements apart.
#[inline(always)]
pub fn sum_terms<M: Multiplier, const ROWS: usize, const UNROLL: usize>(
    multiplier: M,
    left: Matrix<'_>,
    panel: &[f32],
    stride: usize,
) -> Sums<M, ROWS> {
    assert!(left.rows > 0 && left.columns > 0 && panel.len() == left.columns * stride);
    let last = (left.rows - 1) * left.row_stride + (left.columns - 1) * left.column_stride;
    assert!(last < left.data.len());
    // A short strip repeats its last row, whose extra sums are thrown away.
    let rows: [*const f32; ROWS] = std::array::from_fn(|row| {
        left.data.as_ptr().wrapping_add(row.min(left.rows - 1) * left.row_stride)
    });

    let mut sums = [[multiplier.simd().splat(0.0); MOST_VECTORS]; ROWS];
    let mut offset = 0usize;
    let groups = panel.chunks_exact(UNROLL * stride);
    let rest = groups.remainder();
    for group in groups {
        for term in 0..UNROLL {
            // SAFETY: the panel has one run of `stride` for each column of `left`, so `offset` is
            // that of a column, and the last of these lies in `left.data` as asserted above.
            unsafe { add_term(multiplier, &mut sums, &rows, offset, &group[term * stride..]) };
            offset = offset.wrapping_add(left.column_stride);
        }
    }
    for right in rest.chunks_exact(stride) {
        // SAFETY: as in the loop above.
        unsafe { add_term(multiplier, &mut sums, &rows, offset, right) };
        offset = offset.wrapping_add(left.column_stride);
    }
    sums
}

/// # Safety
/// The element at `offset` from each of `rows` must be readable.
#[inline(always)]
unsafe fn add_term<M: Multiplier, const ROWS: usize>(
    multiplier: M,
    sums: &mut Sums<M, ROWS>,
    rows: &[*const f32; ROWS],
    offset: usize,
    right: &[f32],
) {
    let simd = multiplier.simd();
    for row in 0..ROWS {
        // SAFETY: the caller promises it.
        let left = simd.splat(unsafe { rows[row].wrapping_add(offset).read() });
        for vector in 0..M::Simd::TILE_VECTORS {
            let right = simd.load(&right[vector * M::Simd::LANES..]);
            sums[row][vector] = multiplier.accumulate(left, right, sums[row][vector]);
        }
    }
}
