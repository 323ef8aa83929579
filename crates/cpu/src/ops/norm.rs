//! LayerNorm and RMSNorm. A row is read from memory once; its later passes find it in cache.

use coord_compute::ops::{AddNorm, AddNormBackward};

use super::*;
use crate::column_sums::add_column_sums;
use crate::groups::{GROUPS, add, group_height};
use crate::mask::{Mask, Masks, read_origins};
use crate::matrix::{Matrix, MatrixMut};
use crate::normalise::{apply_gain, normalise, through_gain, through_normalisation};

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
        let bias = self.bias.map(Buffer::host_read).transpose()?;
        let bias = bias.as_deref();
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
                        inverse_deviations[index] =
                            normalise(simd, self.kind, values, self.epsilon);
                        apply_gain(simd, values, gain, bias, output);
                    }
                },
            );
        });
        Ok(())
    }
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
        let mut bias_grad = self.bias_grad.map(Buffer::host_write).transpose()?;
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
            let (gain_sums, bias_sums) = sums.split_at_mut(width);
            simd.vectorize(
                #[inline(always)]
                move || {
                    for (index, row) in grad.rows().enumerate() {
                        let grad = grad.row(index);
                        let normalised = normalised.row(row);
                        if self.bias_grad.is_some() {
                            add(bias_sums, grad);
                        }
                        through_gain(simd, grad, normalised, gain, gain_sums);
                        through_normalisation(
                            simd,
                            self.kind,
                            grad,
                            normalised,
                            inverse_deviations[row],
                        );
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
            add(bias_grad.as_deref_mut().unwrap_or_default(), &sums[width..]);
        }
        drop(input_grad);
        add_column_sums(simd, threads, scratch, self.input_grad, self.input_bias_grad)
    }
}

#[inline(always)]
fn through_dropout(mask: Mask, grad: &[f32], input_grad: &mut [f32]) {
    for (column, (input_grad, grad)) in input_grad.iter_mut().zip(grad).enumerate() {
        *input_grad = grad * mask.factor(column);
    }
}
