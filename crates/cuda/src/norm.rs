//! LayerNorm.

use anyhow::Result;
use coord_compute::ops::{AddNorm, AddNormBackward};
use coord_nvidia::{Argument, Matrix};

use super::CudaBackend;
use super::launch::{WARPS, warp_per_row};
use super::scratch::take;
use super::sums::{add_column_sums, add_partial_sums};

/// The widest row that a warp holds in registers: `HELD · WARP · WIDE` of numbers.cu.
const HELD_COLUMNS: usize = 1024;
/// As in norm.cu: the blocks of the fused backward pass that share a multiprocessor.
const RESIDENT_BLOCKS: usize = 3;

/// The most words of partial sums that the backward pass leaves.
pub(super) fn room(multiprocessors: usize, width: usize) -> usize {
    RESIDENT_BLOCKS * multiprocessors * 2 * width.min(HELD_COLUMNS)
}

fn is_fused(gpu: &CudaBackend, width: usize, wide: bool) -> bool {
    gpu.paths.fused_norm && wide && width <= HELD_COLUMNS
}

pub(super) fn forward(gpu: &CudaBackend, op: AddNorm<'_>) -> Result<()> {
    let (rows, width) = (op.validate()?, op.width);
    let (input, output) = (gpu.real(op.input)?, gpu.real(op.output)?);
    let (residual, sum) = (gpu.optional_real(op.residual)?, gpu.optional_real(op.sum)?);
    let (gain, bias) = (gpu.words(op.gain)?, gpu.words(op.bias)?);
    let wide = gpu.wide(width, &[Some(input), Some(output), residual, sum, Some(gain), Some(bias)]);
    // The fused kernel has no last parameter.
    let kernel = if is_fused(gpu, width, wide) { c"fused_add_norm" } else { c"add_norm" };
    launch!(gpu, kernel, warp_per_row(rows);
        input, residual, sum, gain, bias, gpu.words(op.inverse_deviation)?, output, rows, width,
        op.epsilon, gpu.masks(op.dropout)?, wide)
}

pub(super) fn backward(gpu: &CudaBackend, op: AddNormBackward<'_>) -> Result<()> {
    let (rows, width) = (op.validate()?, op.width);
    let (grad, input_grad) = (gpu.matrix(op.grad, [rows, width])?, gpu.real(op.input_grad)?);
    let (normalised, gain) = (gpu.real(op.normalised)?, gpu.words(op.gain)?);
    let (gain_grad, bias_grad) = (gpu.words(op.gain_grad)?, gpu.words(op.bias_grad)?);
    let (inverse_deviation, sum_grad) =
        (gpu.words(op.inverse_deviation)?, gpu.optional_real(op.sum_grad)?);
    let masks = gpu.masks(op.dropout)?;
    let launch = |kernel, grid, last: Argument| {
        launch!(gpu, kernel, grid;
            normalised, inverse_deviation, gain, grad.span(), sum_grad, input_grad, rows, width,
            masks, last)
    };

    let spans = [Some(grad.span()), Some(input_grad), Some(normalised), Some(gain), sum_grad];
    let wide = gpu.wide(width, &spans);
    if !is_fused(gpu, width, wide) {
        add_column_sums(gpu, grad, Some(normalised), gain_grad)?;
        add_column_sums(gpu, grad, None, bias_grad)?;
        return launch(c"add_norm_backward", warp_per_row(rows), wide.into());
    }
    let resident = RESIDENT_BLOCKS * gpu.stream.device().multiprocessors();
    let blocks = rows.div_ceil(2 * WARPS).min(resident);
    let partial = take(&gpu.scratch()?.partial_sums, blocks * 2 * width)?;
    launch(c"fused_add_norm_backward", [blocks, 1, 1], partial.into())?;
    let partial = Matrix::new(partial, blocks, 2 * width)?;
    add_partial_sums(gpu, partial.columns(0..width)?, gain_grad)?;
    add_partial_sums(gpu, partial.columns(width..2 * width)?, bias_grad)
}
