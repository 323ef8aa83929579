//! Layer normalisation. A row is read from memory once; its later passes find it in cache.

use coord_compute::ops::{AddNorm, AddNormBackward};

use super::*;
use crate::groups::{GROUPS, add, group_height};
use crate::mask::{Mask, Masks, read_origins};
use crate::matrix::{Matrix, MatrixMut};
use crate::reduce::{dot, sum};

impl Kernel for AddNorm<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let width = self.width;
        let height = group_height(self.inverse_deviation.len(), width);
        let mut input = self.input.host_write()?;
        let mut output = self.output.host_write()?;
        let mut inverse_deviations = self.inverse_deviation.host_write::<f32>()?;
        let residual = self.residual.map(Buffer::host_read).transpose()?;
        let residual = residual.as_deref().map(|residual| Matrix::new(residual, width));
        let gain = &*self.gain.host_read::<f32>()?;
        let bias = &*self.bias.expect("TODO").host_read::<f32>()?;
        let origins = read_origins(self.dropout)?;
        let masks = &Masks::new(self.dropout, origins.as_deref());

        let mut sum = self.sum.map(Buffer::host_write::<f32>).transpose()?;
        let mut sums = sum.as_deref_mut().unwrap_or_default().chunks_mut(height * width);

        let groups = (MatrixMut::new(&mut input, width).row_blocks(height))
            .zip(MatrixMut::new(&mut output, width).row_blocks(height))
            .zip(inverse_deviations.chunks_mut(height))
            .map(|group| (group, sums.next()));
        threads.for_each(groups, |_, (((mut input, mut output), inverse_deviations), mut sum)| {
            simd.vectorize(
                #[inline(always)]
                move || {
                    for (index, row) in input.rows().enumerate() {
                        let values = input.row(index);
                        let output = &mut output.row(index)[..width];
                        masks.row(row, 0).apply(values, 1.0);
                        if let Some(residual) = residual {
                            add(values, residual.row(row));
                        }
                        if let Some(sum) = &mut sum {
                            sum[index * width..][..width].copy_from_slice(values);
                        }
                        inverse_deviations[index] = normalise(simd, values, self.epsilon);
                        let values = &values[..width];
                        let gain = &gain[..width];
                        let bias = &bias[..width];
                        for c in 0..width {
                            output[c] = simd.fma(values[c], gain[c], bias[c]);
                        }
                    }
                },
            );
        });
        Ok(())
    }
}

/// Returns the inverse deviation.
#[inline(always)]
fn normalise(simd: impl Simd, values: &mut [f32], epsilon: f32) -> f32 {
    let count = values.len() as f32;
    let mean = sum(simd, values) / count;
    for value in &mut *values {
        *value -= mean;
    }
    let inverse_deviation = 1.0 / (dot(simd, values, values) / count + epsilon).sqrt();
    for value in values {
        *value *= inverse_deviation;
    }
    inverse_deviation
}

impl Kernel for AddNormBackward<'_> {
    fn scratch_len(limits: &Limits) -> usize {
        GROUPS * 2 * limits.width
    }

    fn run(self, simd: impl Simd, threads: &mut Threads, scratch: &mut Scratch) -> Result<()> {
        let rows = self.inverse_deviation.len();
        let width = self.width;
        let height = group_height(rows, width);
        let sums_len = rows.div_ceil(height) * 2 * width;
        scratch.require("add_norm_backward", sums_len)?;
        let sums = &mut scratch.get()[..sums_len];
        let mut grad = self.grad.host_write()?;
        let mut input_grad = self.input_grad.host_write()?;
        let mut gain_grad = self.gain_grad.host_write()?;
        let mut bias_grad = self.bias_grad.expect("TODO").host_write()?;
        let normalised = self.normalised.host_read()?;
        let gain = &*self.gain.host_read::<f32>()?;
        let normalised = Matrix::new(&normalised, width);
        let sum_grad = self.sum_grad.map(Buffer::host_read).transpose()?;
        let sum_grad = sum_grad.as_deref().map(|sum_grad| Matrix::new(sum_grad, width));
        let inverse_deviations = &*self.inverse_deviation.host_read::<f32>()?;
        let origins = read_origins(self.dropout)?;
        let masks = &Masks::new(self.dropout, origins.as_deref());

        let groups = (MatrixMut::new(&mut grad, width).row_blocks(height))
            .zip(MatrixMut::new(&mut input_grad, width).row_blocks(height))
            .zip(sums.chunks_mut(2 * width));
        threads.for_each(groups, |_, ((mut grad, mut input_grad), sums)| {
            sums.fill(0.0);
            simd.vectorize(
                #[inline(always)]
                move || {
                    for (index, row) in grad.rows().enumerate() {
                        let grad = grad.row(index);
                        let normalised = normalised.row(row);
                        through_gain(simd, grad, normalised, gain, sums);
                        through_normalisation(simd, grad, normalised, inverse_deviations[row]);
                        if let Some(sum_grad) = sum_grad {
                            add(grad, sum_grad.row(row));
                        }
                        through_dropout(masks.row(row, 0), grad, input_grad.row(index));
                    }
                },
            );
        });
        for sums in sums.chunks(2 * width) {
            add(&mut gain_grad, &sums[..width]);
            add(&mut bias_grad, &sums[width..]);
        }
        Ok(())
    }
}

/// `sums` holds the gain's gradient, then the bias's.
#[inline(always)]
fn through_gain(
    simd: impl Simd,
    grad: &mut [f32],
    normalised: &[f32],
    gain: &[f32],
    sums: &mut [f32],
) {
    let (gain_grad, bias_grad) = sums.split_at_mut(grad.len());
    add(bias_grad, grad);
    for ((sum, &grad), &value) in gain_grad.iter_mut().zip(&*grad).zip(normalised) {
        *sum = simd.fma(grad, value, *sum);
    }
    for (grad, gain) in grad.iter_mut().zip(gain) {
        *grad *= gain;
    }
}

#[inline(always)]
fn through_normalisation(
    simd: impl Simd,
    grad: &mut [f32],
    normalised: &[f32],
    inverse_deviation: f32,
) {
    let count = grad.len() as f32;
    let mean = sum(simd, grad) / count;
    let projection = dot(simd, grad, normalised) / count;
    for (grad, &value) in grad.iter_mut().zip(normalised) {
        *grad = inverse_deviation * simd.fma(value, -projection, *grad - mean);
    }
}

#[inline(always)]
fn through_dropout(mask: Mask, grad: &[f32], input_grad: &mut [f32]) {
    for (column, (input_grad, grad)) in input_grad.iter_mut().zip(grad).enumerate() {
        *input_grad = grad * mask.factor(column);
    }
}
