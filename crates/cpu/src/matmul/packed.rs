//! Small products in `f32` whose caller has packed the operands itself, and keeps them in cache.
//! The right operand and the output are one tile wide, and the output has room for whole strips.
//! All must be inlined into [`Simd::vectorize`], with strides that the compiler can see.

use std::ops::Range;

use coord_compute::ops::Store;

use super::multiplier::Plain;
use super::pack::Strips;
pub use super::tile::MOST_VECTORS;
use super::tile::{TILE_ROWS, store_row, sum_terms, tile_columns};
use crate::matrix::Matrix;
use crate::simd::Simd;

/// Enough to keep the multipliers busy. It is what is left of the usual heads after whole strips.
const SHORT_STRIP: usize = 4;

/// Rows that start `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Strided<Data> {
    pub data: Data,
    pub stride: usize,
}

impl Strided<&mut [f32]> {
    #[inline(always)]
    pub fn reborrow(&mut self) -> Strided<&mut [f32]> {
        Strided { data: self.data, stride: self.stride }
    }

    #[inline(always)]
    pub fn rows(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.data.chunks_exact_mut(self.stride)
    }
}

#[inline(always)]
pub fn multiply(
    simd: impl Simd,
    left: Matrix<'_>,
    right: Strided<&[f32]>,
    output: Strided<&mut [f32]>,
    store: Store,
) {
    let mut first = 0;
    while first < left.rows {
        let strip = left.slice_rows(first..left.rows.min(first + TILE_ROWS));
        let output = Strided { data: &mut output.data[first * output.stride..], ..output };
        multiply_strip(simd, strip, right, output, store);
        first += TILE_ROWS;
    }
}

/// Adds the product of some columns of `left` with `right` to the panel `sums`.
#[inline(always)]
pub fn add_product<S: Simd>(
    simd: S,
    left: Strips<'_>,
    terms: Range<usize>,
    right: Strided<&[f32]>,
    sums: &mut [f32],
) {
    let stride = tile_columns::<S>();
    for (strip, data) in left.iter().zip(sums.chunks_mut(TILE_ROWS * stride)) {
        let strip = strip.slice_columns(terms.clone());
        multiply_strip(simd, strip, right, Strided { data, stride }, Store::Add);
    }
}

#[inline(always)]
pub fn multiply_strip(
    simd: impl Simd,
    left: Matrix<'_>,
    right: Strided<&[f32]>,
    output: Strided<&mut [f32]>,
    store: Store,
) {
    if left.rows >= TILE_ROWS {
        multiply_rows::<TILE_ROWS>(simd, Matrix { rows: TILE_ROWS, ..left }, right, output, store);
    } else if left.rows > SHORT_STRIP {
        multiply_rows::<{ SHORT_STRIP + 1 }>(simd, left, right, output, store);
    } else {
        multiply_rows::<SHORT_STRIP>(simd, left, right, output, store);
    }
}

#[inline(always)]
fn multiply_rows<const ROWS: usize>(
    simd: impl Simd,
    left: Matrix<'_>,
    right: Strided<&[f32]>,
    output: Strided<&mut [f32]>,
    store: Store,
) {
    let to = &mut output.data[..ROWS * output.stride];
    let panel = &right.data[..left.columns * right.stride];
    let sums = sum_terms::<_, ROWS, 4>(Plain(simd), left, panel, right.stride);
    for (row, sums) in sums.into_iter().enumerate() {
        store_row(simd, sums, &mut to[row * output.stride..], store);
    }
}
