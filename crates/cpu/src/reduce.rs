//! Reductions of one row. The compiler may not reorder them, so they use vectors by hand.

use super::simd::{LINE, Simd};

/// Folds the lanes as a tree, which is quicker than a chain.
#[inline(always)]
fn fold_lanes<S: Simd>(simd: S, vector: S::Vector, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; LINE];
    simd.store(vector, &mut lanes);
    for half in [8, 4, 2, 1] {
        if half < S::LANES {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let left = left.chunks_exact(2 * S::LANES);
    let right = right.chunks_exact(2 * S::LANES);
    let rest: f32 = left.remainder().iter().zip(right.remainder()).map(|(a, b)| a * b).sum();
    let mut even = simd.splat(0.0);
    let mut odd = simd.splat(0.0);
    for (left, right) in left.zip(right) {
        even = simd.mul_add(simd.load(left), simd.load(right), even);
        odd = simd.mul_add(simd.load(&left[S::LANES..]), simd.load(&right[S::LANES..]), odd);
    }
    fold_lanes(simd, simd.add(even, odd), |a, b| a + b) + rest
}

/// The products of `left` with each of `rights`. It asks for the memory `ahead` elements after those.
#[inline(always)]
pub fn dots<S: Simd, const N: usize>(
    simd: S,
    left: &[f32],
    rights: [&[f32]; N],
    ahead: usize,
) -> [f32; N] {
    let (lines, rest) = left.as_chunks::<LINE>();
    let mut sums = [simd.splat(0.0); N];
    for (index, line) in lines.iter().enumerate() {
        for (sum, right) in sums.iter_mut().zip(rights) {
            let right = &right[index * LINE..][..LINE];
            simd.prefetch_after(right, ahead);
            for lane in (0..LINE).step_by(S::LANES) {
                *sum = simd.mul_add(simd.load(&line[lane..]), simd.load(&right[lane..]), *sum);
            }
        }
    }
    let mut totals = [0.0; N];
    for ((total, sum), right) in totals.iter_mut().zip(sums).zip(rights) {
        let rest: f32 = rest.iter().zip(&right[lines.len() * LINE..]).map(|(a, b)| a * b).sum();
        *total = fold_lanes(simd, sum, |a, b| a + b) + rest;
    }
    totals
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let pairs = values.chunks_exact(2 * S::LANES);
    let rest: f32 = pairs.remainder().iter().sum();
    let mut even = simd.splat(0.0);
    let mut odd = simd.splat(0.0);
    for pair in pairs {
        even = simd.add(even, simd.load(pair));
        odd = simd.add(odd, simd.load(&pair[S::LANES..]));
    }
    fold_lanes(simd, simd.add(even, odd), |a, b| a + b) + rest
}

/// A NaN may be passed over.
#[inline(always)]
pub fn max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let vectors = values.chunks_exact(S::LANES);
    let rest = vectors.remainder().iter().copied().fold(f32::NEG_INFINITY, larger);
    let mut largest = simd.splat(rest);
    for vector in vectors {
        largest = simd.max(largest, simd.load(vector));
    }
    fold_lanes(simd, largest, larger)
}
