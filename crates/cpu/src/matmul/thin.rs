//! Products of very few rows with weights, as in generating text. Their time is that of reading the
//! weights, so these are read once, in order, and never packed.

use coord_compute::ops::Store;

use super::Product;
use crate::matrix::{MatrixMut, ranges};
use crate::reduce::dots;
use crate::simd::Simd;

/// With more rows than this, packing pays.
pub const MOST_ROWS: usize = 4;
/// The rows of weights that are multiplied side by side.
const ABREAST: usize = 4;

pub fn compute(simd: impl Simd, product: Product<'_>, mut output: MatrixMut<'_>) {
    let Product { left, right, store, .. } = product;
    let weights = right.transposed();
    simd.vectorize(
        #[inline(always)]
        move || {
            for columns in ranges(weights.rows, ABREAST) {
                // A short run repeats its last row, whose extra sums are thrown away.
                let rows: [_; ABREAST] = std::array::from_fn(|it| {
                    weights.row((columns.start + it).min(columns.end - 1))
                });
                for row in 0..left.rows {
                    let sums = dots(simd, left.row(row), rows, ABREAST * weights.row_stride);
                    for (element, sum) in output.row(row)[columns.clone()].iter_mut().zip(sums) {
                        *element = if store == Store::Add { *element + sum } else { sum };
                    }
                }
            }
        },
    );
}
