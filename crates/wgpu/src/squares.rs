//! Exact sums of squares, which are the same on every adapter however their work is divided.
//!
//! A sum is a number in base 2¹⁶, in units of 2⁻³⁰⁰. Each place is a 64-bit count, so nothing is
//! carried until it is read. A last place counts the values that were not finite.

use anyhow::Result;
use coord_compute::Buffer;

use crate::gpu::Gpu;
use crate::kernels::{NormRatio, Squares};
use crate::scratch::take;
use crate::transfers;

/// As in `squares.wgsl`.
const PLACES: usize = 37;
const EACH_THREAD: usize = 64;
pub const WORDS: usize = 2 * PLACES;

pub fn sum(gpu: &mut Gpu, values: &Buffer, sum: &Buffer) -> Result<()> {
    transfers::zero(gpu, sum)?;
    gpu.in_windows(&[Some(values)], 1, |gpu, window| {
        let len = window.len();
        gpu.launch_threads(
            len.div_ceil(EACH_THREAD),
            Squares { values: &values.slice(window), sum, len },
        )
    })
}

pub fn read(words: &[u32]) -> f64 {
    let counts =
        words.as_chunks().0.iter().map(|&[low, high]| u64::from(high) << 32 | u64::from(low));
    let term = |(place, count): (usize, u64)| match place + 1 < PLACES {
        true => count as f64 * f64::from_bits((1023 - 300 + 16 * place as u64) << 52),
        false if count > 0 => f64::NAN,
        false => 0.0,
    };
    counts.enumerate().map(term).sum()
}

/// One `f32` in the scratch: the norm of `numerator`, or 1, over that of `denominator`. It is 1 if
/// either norm is zero.
pub fn norm_ratio(
    gpu: &mut Gpu,
    numerator: Option<&Buffer>,
    denominator: &Buffer,
) -> Result<Buffer> {
    let words = take(&gpu.scratch()?.words, 2 * WORDS + 1)?;
    let [above, below, ratio] =
        [0..WORDS, WORDS..2 * WORDS, 2 * WORDS..words.len()].map(|range| words.slice(range));
    numerator.map_or(Ok(()), |values| sum(gpu, values, &above))?;
    sum(gpu, denominator, &below)?;
    let call =
        NormRatio { numerator: numerator.and(Some(&above)), denominator: &below, ratio: &ratio };
    gpu.launch_groups(1, call).map(|()| ratio)
}
