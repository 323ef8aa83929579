//! LayerNorm and RMSNorm of one row, and their backward passes.

use coord_compute::ops::NormKind;

use crate::reduce::{dot, sum};
use crate::simd::Simd;

/// Returns the inverse deviation.
#[inline(always)]
pub fn normalise(simd: impl Simd, kind: NormKind, values: &mut [f32], epsilon: f32) -> f32 {
    let count = values.len() as f32;
    if kind == NormKind::Layer {
        let mean = sum(simd, values) / count;
        for value in &mut *values {
            *value -= mean;
        }
    }
    let inverse_deviation = 1.0 / (dot(simd, values, values) / count + epsilon).sqrt();
    for value in values {
        *value *= inverse_deviation;
    }
    inverse_deviation
}

#[inline(always)]
pub fn apply_gain(
    simd: impl Simd,
    normalised: &[f32],
    gain: &[f32],
    bias: Option<&[f32]>,
    output: &mut [f32],
) {
    let columns = output.iter_mut().zip(normalised.iter().zip(gain));
    if let Some(bias) = bias {
        for ((output, (&value, &gain)), &bias) in columns.zip(bias) {
            *output = simd.fma(value, gain, bias);
        }
    } else {
        for (output, (value, gain)) in columns {
            *output = value * gain;
        }
    }
}

#[inline(always)]
pub fn through_gain(
    simd: impl Simd,
    grad: &mut [f32],
    normalised: &[f32],
    gain: &[f32],
    gain_grad: &mut [f32],
) {
    for ((sum, &grad), &value) in gain_grad.iter_mut().zip(&*grad).zip(normalised) {
        *sum = simd.fma(grad, value, *sum);
    }
    for (grad, gain) in grad.iter_mut().zip(gain) {
        *grad *= gain;
    }
}

#[inline(always)]
pub fn through_normalisation(
    simd: impl Simd,
    kind: NormKind,
    grad: &mut [f32],
    normalised: &[f32],
    inverse_deviation: f32,
) {
    let count = grad.len() as f32;
    let mean = if kind == NormKind::Layer { sum(simd, grad) / count } else { 0.0 };
    let projection = dot(simd, grad, normalised) / count;
    for (grad, &value) in grad.iter_mut().zip(normalised) {
        *grad = inverse_deviation * simd.fma(value, -projection, *grad - mean);
    }
}
