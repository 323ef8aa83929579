//! Moving, rounding and dropping rows.

use anyhow::{Result, ensure};
use coord_compute::ops::{GatherRows, Store};
use coord_compute::{Buffer, Dropout};

use super::CudaBackend;
use super::launch::{flat, warp_per_row};

pub(super) fn gather(gpu: &CudaBackend, op: GatherRows<'_>) -> Result<()> {
    let (rows, table_rows) = (op.validate()?, op.table.len() / op.width);
    let (table, output) = (gpu.real(op.table)?, gpu.real(op.output)?);
    launch!(gpu, c"gather_rows", warp_per_row(rows);
        table, table_rows, gpu.words(op.indices)?, output, rows, op.width, op.store == Store::Add,
        gpu.wide(op.width, &[Some(table), Some(output)]), gpu.fault.span())
}

pub(super) fn dropout(
    gpu: &CudaBackend,
    values: &Buffer,
    width: usize,
    dropout: Dropout<'_>,
) -> Result<()> {
    let (rows, values) = (dropout.validate(values, width)?, gpu.real(values)?);
    launch!(gpu, c"dropout_rows", warp_per_row(rows);
        values, rows, width, gpu.masks(Some(dropout))?, gpu.wide(width, &[Some(values)]))
}

pub(super) fn narrow(gpu: &CudaBackend, from: &Buffer, to: &Buffer) -> Result<()> {
    let len = from.len();
    ensure!(to.len() == len, "cannot round {len} elements into {}", to.len());
    launch!(gpu, c"narrow_values", flat(len); gpu.words(from)?, gpu.real(to)?, len)
}
