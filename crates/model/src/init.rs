//! Initial weights. Each is a function of a key and its index, the same on every machine.

use std::f64::consts::{PI, SQRT_2};
use std::sync::LazyLock;

use coord_job::random::derive;
use rayon::prelude::*;

/// How a matrix starts, unless `--init_checkpoint` holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    Constant(f32),
    /// A normal distribution of this deviation, cut off at twice the deviation.
    TruncatedNormal(f32),
    /// A normal distribution of this deviation.
    Normal(f32),
    /// One row of a matrix is zero, and the rest normal.
    #[doc(hidden)]
    NormalButRow {
        deviation: f32,
        row: usize,
        width: usize,
    },
}

impl Init {
    /// Fills `values` from a tensor's element `first` on, which is even.
    pub(crate) fn fill(self, key: u64, first: usize, values: &mut [f32]) {
        match self {
            Self::Constant(value) => values.fill(value),
            Self::TruncatedNormal(deviation) => fill_truncated(key, deviation, first, values),
            Self::Normal(deviation) => fill_normal(key, deviation, first, values),
            Self::NormalButRow { deviation, row, width } => {
                fill_normal(key, deviation, first, values);
                let [start, end] =
                    [row, row + 1].map(|it| (it * width).saturating_sub(first).min(values.len()));
                values[start..end].fill(0.0);
            }
        }
    }
}

const CUT: f64 = 2.0;
const INTERVAL_BITS: u32 = 12;
const INTERVALS: usize = 1 << INTERVAL_BITS;
const VALUES_PER_TASK: usize = 1 << 16;

/// The truncated distribution's quantiles. Between two of them a straight line is off by less
/// than 1e-5 deviations, and needs neither a rejection nor a logarithm.
static QUANTILES: LazyLock<[f32; INTERVALS + 1]> = LazyLock::new(|| {
    let mass = libm::erf(CUT / SQRT_2);
    let mut x = -CUT;
    std::array::from_fn(|index| {
        let target = mass * (2.0 * index as f64 / INTERVALS as f64 - 1.0);
        // Newton's method, from the last quantile.
        for _ in 0..3 {
            x -= (libm::erf(x / SQRT_2) - target) / ((2.0 / PI).sqrt() * libm::exp(-0.5 * x * x));
        }
        x as f32
    })
});

/// By Box and Muller's transform, two values at a time.
fn fill_normal(key: u64, deviation: f32, first: usize, values: &mut [f32]) {
    const UNIT: f32 = 1.0 / (1_u64 << 32) as f32;
    let pairs = values.par_chunks_mut(2).with_min_len(VALUES_PER_TASK);
    pairs.enumerate().for_each(|(index, pair)| {
        let bits = derive(key, (first / 2 + index) as u64);
        let radius = deviation * (-2.0 * libm::logf(((bits >> 32) + 1) as f32 * UNIT)).sqrt();
        let (sine, cosine) = libm::sincosf(bits as u32 as f32 * UNIT * std::f32::consts::TAU);
        pair.iter_mut().zip([cosine, sine]).for_each(|(value, part)| *value = radius * part);
    });
}

fn fill_truncated(key: u64, deviation: f32, first: usize, values: &mut [f32]) {
    let quantiles = &*QUANTILES;
    values.par_chunks_mut(VALUES_PER_TASK).enumerate().for_each(|(task, chunk)| {
        for (value, index) in chunk.iter_mut().zip((first + task * VALUES_PER_TASK) as u64..) {
            let bits = derive(key, index);
            let interval = (bits >> (u64::BITS - INTERVAL_BITS)) as usize;
            let fraction = f32::from(bits as u16) / 65536.0;
            let low = quantiles[interval];
            let high = quantiles[interval + 1];
            *value = deviation * (low + fraction * (high - low));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_normal_distribution_but_for_the_padding_row() {
        let mut values = vec![1.0; 400_001];
        Init::NormalButRow { deviation: 0.5, row: 2, width: 3 }.fill(5, 0, &mut values);
        let zeros: Vec<_> = (0..values.len()).filter(|&index| values[index] == 0.0).collect();
        assert_eq!(zeros, [6, 7, 8]);
        for (bound, share) in [(-1.5, 0.00135), (-0.5, 0.15866), (0.0, 0.5), (1.0, 0.97725)] {
            let found = values.iter().filter(|&&value| value < bound).count() as f64 / 400_000.0;
            assert!((found - share).abs() < 0.005 * f64::sqrt(share), "{found} below {bound}");
        }
    }

    #[test]
    fn follows_the_truncated_normal_distribution() {
        let mut values = vec![0.0; 400_000];
        Init::TruncatedNormal(0.02).fill(5, 0, &mut values);
        let mean_of = |term: &dyn Fn(f64) -> f64| {
            values.iter().map(|&value| term(f64::from(value) / 0.02)).sum::<f64>() / 400_000.0
        };
        assert!(values.iter().all(|value| value.abs() <= 0.04));
        assert!(mean_of(&|x| x).abs() < 0.005);
        // The variance is 1 − 4φ(2) / (2Φ(2) − 1), and the share within one deviation 0.6827 / 0.9545.
        assert!((mean_of(&|x| x * x) - 0.7737).abs() < 0.005);
        assert!((mean_of(&|x| f64::from(x.abs() < 1.0)) - 0.7152).abs() < 0.003);
        assert_ne!(values[..8], values[VALUES_PER_TASK..][..8]);
    }
}
