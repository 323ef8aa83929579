//! The gradient's norm and the update.

use anyhow::Result;

use super::CudaBackend;
use super::launch::{FLAT_BLOCKS, flat};
use super::scratch::take;
use crate::ops::AdamUpdate;
use crate::{Backend, Buffer};

pub(super) fn sum_of_squares(gpu: &CudaBackend, values: &Buffer) -> Result<f64> {
    let grid = flat(values.len());
    let partial = take(&gpu.scratch()?.partial_sums, 2 * grid[0])?;
    launch!(gpu, c"sum_of_squares", grid; gpu.span(values)?, values.len(), partial)?;
    let sums = &mut [0.0_f64; FLAT_BLOCKS][..grid[0]];
    gpu.read(partial, bytemuck::cast_slice_mut(sums))?;
    Ok(sums.iter().fold(0.0, |total, sum| total + sum))
}

pub(super) fn adam_update(gpu: &CudaBackend, op: AdamUpdate<'_>) -> Result<()> {
    op.validate(gpu.precision().into())?;
    let len = op.parameters.len();
    launch!(gpu, c"adam_update", flat(len);
        gpu.span(op.parameters)?,
        gpu.span(op.grads)?,
        gpu.span(op.first_moment)?,
        gpu.span(op.second_moment)?,
        len, op.grad_scale, op.learning_rate, op.beta1, op.beta2, op.epsilon, op.weight_decay)
}

pub(super) fn lamb_update(_: &CudaBackend, _: crate::ops::LambUpdate<'_>) -> Result<()> {
    anyhow::bail!("the CUDA backend has no LAMB")
}
