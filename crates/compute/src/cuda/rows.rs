//! Moving, dropping and summing rows.

use anyhow::Result;
use coord_cuda::{Matrix, Span};

use super::CudaBackend;
use super::launch::{THREADS, warp_per_row};
use super::scratch::take;
use crate::ops::{GatherRows, ScatterAddRows, Store};
use crate::{Buffer, Dropout};

/// How many groups of blocks share out a table's rows. Each group reads every index.
const SCATTER_GROUPS: usize = 256;

pub(super) fn gather(gpu: &CudaBackend, op: GatherRows<'_>) -> Result<()> {
    let (rows, table_rows) = (op.validate()?, op.table.len() / op.width);
    let (table, indices) = (gpu.span(op.table)?, gpu.span(op.indices)?);
    let output = gpu.span(op.output)?;
    launch!(gpu, c"gather_rows", warp_per_row(rows);
        table, table_rows, indices, output, rows, op.width, op.store == Store::Add,
        gpu.fault.span())
}

pub(super) fn scatter_add(gpu: &CudaBackend, op: ScatterAddRows<'_>) -> Result<()> {
    let (rows, table_rows) = (op.validate()?, op.table.len() / op.width);
    let (table, indices) = (gpu.span(op.table)?, gpu.span(op.indices)?);
    let input = gpu.span(op.input)?;
    let groups = table_rows.clamp(1, SCATTER_GROUPS).min(rows.div_ceil(8));
    launch!(gpu, c"scatter_add_rows", [groups, op.width.div_ceil(THREADS), 1];
        input, indices, table, table_rows, rows, op.width, gpu.fault.span())
}

pub(super) fn dropout(
    gpu: &CudaBackend,
    values: &Buffer,
    width: usize,
    dropout: Dropout<'_>,
) -> Result<()> {
    let rows = dropout.validate(values, width)?;
    launch!(gpu, c"dropout_rows", warp_per_row(rows);
        gpu.span(values)?, rows, width, gpu.masks(Some(dropout))?)
}

/// The rows that the first stage of [`add_column_sums`] leaves.
pub(super) fn partial_rows(rows: usize) -> usize {
    rows.div_ceil(32).min(256)
}

/// Adds to `sums` the sum of the rows of `values`, each element times its factor if there are any.
pub(super) fn add_column_sums(
    gpu: &CudaBackend,
    values: Matrix,
    factors: Option<Span>,
    sums: Span,
) -> Result<()> {
    let [rows, width] = values.shape();
    if rows == 0 {
        return Ok(());
    }
    let (blocks, parts) = (width.div_ceil(THREADS), partial_rows(rows));
    let partial = take(&gpu.scratch()?.partial_sums, parts * width)?;
    launch!(gpu, c"sum_columns", [blocks, parts, 1];
        values.span(), factors, partial, rows, width, false)?;
    launch!(gpu, c"sum_columns", [blocks, 1, 1]; partial, None, sums, parts, width, true)
}
