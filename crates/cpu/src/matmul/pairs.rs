//! Rounds an operand to bf16, and joins every two terms of its sums in one word. The rest of a
//! product moves such words as it does `f32`, and has half as many of them.

use crate::matrix::Matrix;
use crate::simd::Simd;

const UPPER: u32 = 0xffff_0000;

/// To the nearest, ties to even, in the upper half. `vdpbf16ps` takes subnormal numbers as zero.
#[inline(always)]
fn round(value: f32) -> u32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & UPPER;
    let normal = if rounded & 0x7f80_0000 == 0 { 0 } else { rounded };
    if value.is_nan() { 0x7fc0_0000 } else { normal }
}

#[inline(always)]
fn join(even: f32, odd: f32) -> f32 {
    f32::from_bits(round(odd) | round(even) >> 16)
}

/// One lane of `vdpbf16ps`, which adds the odd product first.
#[inline(always)]
pub fn mul_add(simd: impl Simd, a: f32, b: f32, sum: f32) -> f32 {
    let odd = |pair: f32| f32::from_bits(pair.to_bits() & UPPER);
    let even = |pair: f32| f32::from_bits(pair.to_bits() << 16);
    simd.fma(even(a), even(b), simd.fma(odd(a), odd(b), sum))
}

/// Joins neighbouring columns; a last one that is left over goes with zero.
pub fn join_columns<'a>(simd: impl Simd, matrix: Matrix<'_>, buffer: &'a mut [f32]) -> Matrix<'a> {
    let rows = matrix.rows;
    let columns = matrix.columns.div_ceil(2);
    let words = &mut buffer[..rows * columns];
    if matrix.column_stride == 1 {
        simd.vectorize(
            #[inline(always)]
            || join_within_rows(matrix, words),
        );
        Matrix::new(words, columns)
    } else {
        simd.vectorize(
            #[inline(always)]
            || join_rows(matrix.transposed(), words),
        );
        Matrix::new(words, rows).transposed()
    }
}

#[inline(always)]
fn join_within_rows(matrix: Matrix<'_>, words: &mut [f32]) {
    for (row, words) in words.chunks_exact_mut(matrix.columns.div_ceil(2)).enumerate() {
        let (pairs, rest) = matrix.row(row).as_chunks();
        for (word, &[even, odd]) in words.iter_mut().zip(pairs) {
            *word = join(even, odd);
        }
        if let [last] = *rest {
            words[pairs.len()] = join(last, 0.0);
        }
    }
}

#[inline(always)]
fn join_rows(matrix: Matrix<'_>, words: &mut [f32]) {
    for (pair, words) in words.chunks_exact_mut(matrix.columns).enumerate() {
        let evens = words.iter_mut().zip(matrix.row(2 * pair));
        if 2 * pair + 1 == matrix.rows {
            evens.for_each(|(word, &even)| *word = join(even, 0.0));
            return;
        }
        for ((word, &even), &odd) in evens.zip(matrix.row(2 * pair + 1)) {
            *word = join(even, odd);
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn rounding_is_that_of_the_half_crate_but_for_subnormal_numbers() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                let found = f32::from_bits(round(value));
                let exact = bf16::from_f32(value).to_f32();
                let expected = if exact.is_subnormal() { 0.0 } else { exact };
                assert!(found == expected || found.is_nan() && value.is_nan(), "{value:e}");
            }
        }
    }
}
