//! What `fp16` multiplies gradients by, so that small ones do not round to zero.

use coord_job::{Job, Precision};

/// A gradient that overflows unscaled is not the scale's fault.
const SMALLEST: f64 = 1.0;
/// Keeps the scale, and gradients that it multiplies, far within the range of `f32`.
const LARGEST: f64 = (1_u64 << 40) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LossScale {
    pub factor: f64,
    /// Updates since the factor last changed.
    pub age: u64,
}

impl LossScale {
    /// `None` in a precision that needs none.
    pub fn of(job: &Job, stored: Option<Self>) -> Option<Self> {
        let Self { factor, age } =
            stored.unwrap_or(Self { factor: job.loss_scaling.initial, age: 0 });
        // Unlike `clamp`, this also replaces a NaN.
        let factor = LARGEST.min(factor).max(SMALLEST);
        (job.precision == Precision::Fp16).then_some(Self { factor, age })
    }

    pub fn factor_of(scale: Option<Self>) -> f64 {
        scale.map_or(1.0, |scale| scale.factor)
    }

    /// The scale to try after an overflow, if there is a smaller one.
    pub fn halved(self) -> Option<Self> {
        let factor = SMALLEST.max(self.factor / 2.0);
        (factor < self.factor).then_some(Self { factor, age: 0 })
    }

    pub fn after_update(self, window: u64) -> Self {
        match self.age.saturating_add(1) {
            age if age < window => Self { age, ..self },
            _ => Self { factor: LARGEST.min(self.factor * 2.0), age: 0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;

    #[test]
    fn the_scale_doubles_after_a_window_and_halves_down_to_one() {
        let start = LossScale { factor: 6.0, age: 1 };
        let rising = successors(Some(start), |scale| Some(scale.after_update(3)));
        assert!(rising.map(|scale| scale.factor).take(6).eq([6.0, 6.0, 12.0, 12.0, 12.0, 24.0]));
        let falling = successors(Some(start), |scale| scale.halved());
        assert!(falling.map(|it| (it.factor, it.age)).eq([(6.0, 1), (3.0, 0), (1.5, 0), (1.0, 0)]));
    }
}
