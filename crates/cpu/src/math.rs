//! Elementary functions without branches or calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::Simd;

/// `√(2/π)`
const ROOT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The coefficients start with the constant. Pairing them halves the chain of operations that wait
/// for each other, which is what limits these functions.
#[inline(always)]
fn quintic(simd: impl Simd, x: f32, [a, b, c, d, e, f]: [f32; 6]) -> f32 {
    let upper = simd.fma(simd.fma(f, x, e), x * x, simd.fma(d, x, c));
    simd.fma(upper, x * x, simd.fma(b, x, a))
}

/// Adding this rounds to a whole number and leaves it, as a biased exponent, in the low bits.
const ROUNDER: f32 = ((3 << 22) + 127) as f32;
/// The minimax fit of 2^r between −½ and ½ that is exact at 0; its relative error is 1e-7.
#[expect(clippy::approx_constant, reason = "the fit moves it away from ln 2")]
const POWER: [f32; 6] =
    [1.0, 0.693_147, 0.240_222_42, 0.055_507_34, 0.009_671_518, 0.001_326_473_5];

/// For `x` up to 88. Below −60 it is 0, which keeps slow subnormal numbers out of later products.
/// Its error grows with `|x|`, but no faster than the effect of having rounded `x`.
#[inline(always)]
pub fn exp(simd: impl Simd, x: f32) -> f32 {
    let rounded = simd.fma(x, LOG2_E, ROUNDER);
    let rest = simd.fma(x, LOG2_E, ROUNDER - rounded);
    let result = quintic(simd, rest, POWER) * f32::from_bits(rounded.to_bits() << 23);
    if x < -60.0 { 0.0 } else { result }
}

/// As [`exp`], but a power of two, which takes fewer multiplications.
#[inline(always)]
pub fn exp2(simd: impl Simd, x: f32) -> f32 {
    let rounded = x + ROUNDER;
    let rest = x + (ROUNDER - rounded);
    let result = quintic(simd, rest, POWER) * f32::from_bits(rounded.to_bits() << 23);
    if x < -60.0 * LOG2_E { 0.0 } else { result }
}

/// The value and slope of a function at one point. The compiler drops the one that is not used.
pub struct Point {
    pub value: f32,
    pub slope: f32,
}

/// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
#[inline(always)]
pub fn gelu_erf(simd: impl Simd, x: f32) -> Point {
    const TAIL: [f32; 6] =
        [0.0, 0.319_381_53, -0.356_563_78, 1.781_477_9, -1.821_255_9, 1.330_274_5];
    let density = exp(simd, -0.5 * x * x) * (0.5 * ROOT_2_OVER_PI);
    let t = 1.0 / simd.fma(x.abs(), 0.231_641_9, 1.0);
    let tail = density * quintic(simd, t, TAIL);
    let below = if x < 0.0 { tail } else { 1.0 - tail };
    Point { value: x * below, slope: simd.fma(x, density, below) }
}

/// Written with `(1 + tanh u) / 2 = 1 / (1 + e^(−2u))`, which does not cancel.
#[inline(always)]
pub fn gelu_tanh(simd: impl Simd, x: f32) -> Point {
    const LINEAR: f32 = 2.0 * ROOT_2_OVER_PI;
    const CUBIC: f32 = 0.044715 * LINEAR;
    let decay = exp(simd, -x.abs() * simd.fma(x * x, CUBIC, LINEAR));
    let larger = 1.0 / (1.0 + decay);
    let smaller = decay * larger;
    let below = if x < 0.0 { smaller } else { larger };
    let density = larger * smaller * simd.fma(x * x, 3.0 * CUBIC, LINEAR);
    Point { value: x * below, slope: simd.fma(x, density, below) }
}

#[inline(always)]
pub fn silu(simd: impl Simd, x: f32) -> Point {
    let decay = exp(simd, -x.abs());
    let larger = 1.0 / (1.0 + decay);
    let smaller = decay * larger;
    let logistic = if x < 0.0 { smaller } else { larger };
    Point { value: x * logistic, slope: simd.fma(x, larger * smaller, logistic) }
}

#[inline(always)]
pub fn relu(_: impl Simd, x: f32) -> Point {
    if x <= 0.0 { Point { value: 0.0, slope: 0.0 } } else { Point { value: x, slope: 1.0 } }
}

#[inline(always)]
pub fn tanh(simd: impl Simd, x: f32) -> Point {
    const TAYLOR: [f32; 6] =
        [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let decay = exp(simd, -2.0 * x.abs());
    let inverse = 1.0 / (1.0 + decay);
    // Near zero `1 − decay` cancels.
    let near = x * quintic(simd, x * x, TAYLOR);
    let far = ((1.0 - decay) * inverse).copysign(x);
    Point { value: if x.abs() < 0.25 { near } else { far }, slope: 4.0 * decay * inverse * inverse }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InstructionSet;
    use crate::isa::with_simd;

    /// The largest error between `-60` and `60`, relative to the true value plus a floor.
    fn worst(found: impl Fn(f32) -> f32, exact: impl Fn(f64) -> f64, floor: fn(f64) -> f64) -> f64 {
        let points = (-20_000..=20_000).map(|i| 60.0 * (i as f32 / 20_000.0).powi(3));
        let error = |x: f32| {
            let exact = exact(x.into());
            (f64::from(found(x)) - exact).abs() / (exact.abs() + floor(x.into()))
        };
        points.map(error).max_by(f64::total_cmp).unwrap()
    }

    #[test]
    fn functions_are_within_a_few_roundings_of_libm() {
        let gelu = |x: f64| 0.5 * x * libm::erfc(-x / 2f64.sqrt());
        for set in InstructionSet::available() {
            let errors = with_simd!(set, |simd| [
                worst(|x| exp(simd, x), f64::exp, |x| x.exp() * x.abs() / 8.0),
                worst(|x| exp2(simd, x), f64::exp2, |_| 0.0),
                worst(|x| tanh(simd, x).value, f64::tanh, |_| 1e-30),
                worst(|x| gelu_erf(simd, x).value, gelu, |_| 0.5),
                worst(|x| silu(simd, x).value, |x| x / (1.0 + (-x).exp()), |_| 0.5),
            ]);
            assert!(errors.iter().all(|&error| error < 6e-7), "{set}: {errors:?}");
        }
    }

    #[test]
    fn a_nan_is_never_hidden() {
        for set in InstructionSet::available() {
            with_simd!(set, |simd| {
                assert!(exp(simd, f32::NAN).is_nan());
                assert!(exp2(simd, f32::NAN).is_nan());
                assert_eq!(exp2(simd, f32::NEG_INFINITY), 0.0);
                assert_eq!(exp(simd, f32::NEG_INFINITY), 0.0);
                for function in [gelu_erf, gelu_tanh, relu, silu, tanh] {
                    assert!(function(simd, f32::NAN).value.is_nan());
                }
            });
        }
    }
}
