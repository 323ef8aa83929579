//! LayerNorm.

use anyhow::{Result, ensure};

use super::CudaBackend;
use super::launch::warp_per_row;
use super::rows::add_column_sums;
use crate::ops::{AddNorm, AddNormBackward};

pub(super) fn forward(gpu: &CudaBackend, op: AddNorm<'_>) -> Result<()> {
    let rows = op.validate()?;
    ensure!(op.sum.is_none(), "the GPU has no pre-LayerNorm blocks; use --device cpu");
    launch!(gpu, c"add_norm", warp_per_row(rows);
        gpu.span(op.input)?,
        op.residual.map(|residual| gpu.span(residual)).transpose()?,
        gpu.span(op.gain)?,
        gpu.span(op.bias)?,
        gpu.span(op.inverse_deviation)?,
        gpu.span(op.output)?,
        rows, op.width, op.epsilon, gpu.masks(op.dropout)?)
}

pub(super) fn backward(gpu: &CudaBackend, op: AddNormBackward<'_>) -> Result<()> {
    let rows = op.validate()?;
    ensure!(op.sum_grad.is_none(), "the GPU has no pre-LayerNorm blocks; use --device cpu");
    let grad = gpu.matrix(op.grad, [rows, op.width])?;
    let normalised = gpu.span(op.normalised)?;
    add_column_sums(gpu, grad, Some(normalised), gpu.span(op.gain_grad)?)?;
    add_column_sums(gpu, grad, None, gpu.span(op.bias_grad)?)?;
    launch!(gpu, c"add_norm_backward", warp_per_row(rows);
        normalised,
        gpu.span(op.inverse_deviation)?,
        gpu.span(op.gain)?,
        grad.span(),
        gpu.span(op.input_grad)?,
        rows, op.width, gpu.masks(op.dropout)?)
}
