//! Sums over the rows of a matrix, in a fixed order: the gradients of biases and gains.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Activation, Store};

use crate::gpu::Gpu;
use crate::kernels::ColumnSums;

/// As in `column_sums.wgsl`.
const COLUMNS: usize = 64;
/// Fewer rows are not worth a part of their own.
const FEWEST_ROWS: usize = 128;
const MOST_PARTS: usize = 128;

/// Adds the rows of `terms` to `sums`, if that is given.
pub fn add_rows(gpu: &mut Gpu, terms: &Buffer, sums: Option<&Buffer>) -> Result<()> {
    sums.map_or(Ok(()), |sums| add(gpu, terms, sums.len(), None, None, sums))
}

/// Likewise for the first columns of rows that are `stride` apart, each times its factor.
pub fn add_products(
    gpu: &mut Gpu,
    terms: &Buffer,
    stride: usize,
    factors: &Buffer,
    sums: &Buffer,
) -> Result<()> {
    add(gpu, terms, stride, Some(factors), None, sums)
}

/// Adds the rows of the gradient of an activation's argument, which are never rounded, from that of
/// its output. A gate's output is half as wide.
pub fn add_argument_grads(
    gpu: &mut Gpu,
    (activation, argument): (Activation, &Buffer),
    output_grad: &Buffer,
    sums: &Buffer,
) -> Result<()> {
    let stride = sums.len() * output_grad.len() / argument.len();
    add(gpu, output_grad, stride, Some(argument), Some(activation), sums)
}

fn add(
    gpu: &mut Gpu,
    terms: &Buffer,
    stride: usize,
    factors: Option<&Buffer>,
    activation: Option<Activation>,
    sums: &Buffer,
) -> Result<()> {
    let (rows, width) = (terms.len() / stride, sums.len());
    if rows == 0 {
        return Ok(());
    }
    let partial_sums = gpu.scratch()?.partial_sums;
    let parts = (rows / FEWEST_ROWS).min(MOST_PARTS).min(partial_sums.len() / width).max(1);
    let across = width.div_ceil(COLUMNS);
    let call = ColumnSums {
        terms,
        sums,
        factors,
        rows,
        width,
        stride,
        rows_in_part: rows,
        adds: Store::Add,
        activation,
    };
    if parts == 1 {
        return gpu.launch_groups(across, call);
    }
    let sums_of_parts = &partial_sums.prefix(parts * width);
    let rows_in_part = rows.div_ceil(parts);
    let in_parts = ColumnSums { sums: sums_of_parts, rows_in_part, adds: Store::Overwrite, ..call };
    gpu.launch_groups(across * parts, in_parts)?;
    add_rows(gpu, sums_of_parts, Some(sums))
}
