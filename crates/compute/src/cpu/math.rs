//! Elementary functions without branches or calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::Simd;

/// `√(2/π)`
const ROOT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The coefficients start with the highest power.
#[inline(always)]
fn polynomial<const N: usize>(simd: impl Simd, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = simd.fma(sum, x, coefficient);
    }
    sum
}

/// For `x` up to 88. Below −60 it is 0, which keeps slow subnormal numbers out of later products.
#[inline(always)]
pub fn exp(simd: impl Simd, x: f32) -> f32 {
    // Adding this rounds to a whole number and leaves it, as a biased exponent, in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let rounded = simd.fma(x, LOG2_E, ROUNDER);
    let exponent = rounded - ROUNDER;
    let rest = simd.fma(exponent, -LN_2[1], simd.fma(exponent, -LN_2[0], x));
    let result = polynomial(simd, rest, TAYLOR) * f32::from_bits(rounded.to_bits() << 23);
    if x < -60.0 { 0.0 } else { result }
}

/// The value and slope of a function at one point. The compiler drops the one that is not used.
pub struct Point {
    pub value: f32,
    pub slope: f32,
}

/// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
#[inline(always)]
pub fn gelu_erf(simd: impl Simd, x: f32) -> Point {
    const TAIL: [f32; 5] = [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let density = exp(simd, -0.5 * x * x) * (0.5 * ROOT_2_OVER_PI);
    let t = 1.0 / simd.fma(x.abs(), 0.231_641_9, 1.0);
    let tail = density * t * polynomial(simd, t, TAIL);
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
pub fn relu(_: impl Simd, x: f32) -> Point {
    if x <= 0.0 { Point { value: 0.0, slope: 0.0 } } else { Point { value: x, slope: 1.0 } }
}

#[inline(always)]
pub fn tanh(simd: impl Simd, x: f32) -> Point {
    const TAYLOR: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let decay = exp(simd, -2.0 * x.abs());
    let inverse = 1.0 / (1.0 + decay);
    // Near zero `1 − decay` cancels.
    let (near, far) = (x * polynomial(simd, x * x, TAYLOR), ((1.0 - decay) * inverse).copysign(x));
    Point { value: if x.abs() < 0.25 { near } else { far }, slope: 4.0 * decay * inverse * inverse }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::InstructionSet;
    use crate::cpu::isa::with_simd;

    /// The largest error between `-60` and `60`, relative to the true value plus `floor`.
    fn worst(found: impl Fn(f32) -> f32, exact: impl Fn(f64) -> f64, floor: f64) -> f64 {
        let points = (-20_000..=20_000).map(|i| 60.0 * (i as f32 / 20_000.0).powi(3));
        let error = |x: f32| {
            let exact = exact(x.into());
            (f64::from(found(x)) - exact).abs() / (exact.abs() + floor)
        };
        points.map(error).max_by(f64::total_cmp).unwrap()
    }

    #[test]
    fn functions_are_within_a_few_roundings_of_libm() {
        let gelu = |x: f64| 0.5 * x * libm::erfc(-x / 2f64.sqrt());
        for set in InstructionSet::available() {
            let errors = with_simd!(set, |simd| [
                worst(|x| exp(simd, x), f64::exp, 0.0),
                worst(|x| tanh(simd, x).value, f64::tanh, 1e-30),
                worst(|x| gelu_erf(simd, x).value, gelu, 0.5),
            ]);
            assert!(errors.iter().all(|&error| error < 6e-7), "{set}: {errors:?}");
        }
    }

    #[test]
    fn a_nan_is_never_hidden() {
        for set in InstructionSet::available() {
            with_simd!(set, |simd| {
                assert!(exp(simd, f32::NAN).is_nan());
                assert_eq!(exp(simd, f32::NEG_INFINITY), 0.0);
                for function in [gelu_erf, gelu_tanh, relu, tanh] {
                    assert!(function(simd, f32::NAN).value.is_nan());
                }
            });
        }
    }
}
