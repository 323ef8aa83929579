//! Operations that move or mask whole rows, and how row-wise work is shared among threads.

use anyhow::Result;
use coord_compute::ops::{GatherRows, ScatterAddRows, Store};
use coord_compute::validate::all_below;
use coord_compute::{Buffer, Dropout};

use super::mask::Masks;
use super::matrix::{Matrix, MatrixMut};
use super::scratch::Threads;
use super::simd::Simd;

/// The most groups that rows are divided into.
pub const GROUPS: usize = 64;
/// Fewer elements than this do not pay for waking a thread.
const GROUP_ELEMENTS: usize = 16 * 1024;
/// Rows may repeat in a scatter, so its threads take columns, this many at a time.
const SCATTER_COLUMNS: usize = 128;

/// The rows in a group. It ignores the thread count, so sums over groups keep their bits.
pub fn group_height(rows: usize, width: usize) -> usize {
    rows.div_ceil(GROUPS).max(GROUP_ELEMENTS.div_ceil(width))
}

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// Adds every row of `partial_sums`, in order, to `sums`.
pub fn add_all(sums: &mut [f32], partial_sums: &[f32]) {
    for row in partial_sums.chunks_exact(sums.len()) {
        add(sums, row);
    }
}

pub fn gather(threads: &mut Threads, op: GatherRows<'_>) -> Result<()> {
    let height = group_height(op.validate()?, op.width);
    let (table, indices) = (op.table.host_read()?, op.indices.host_read::<u32>()?);
    let (table, mut output) = (Matrix::new(&table, op.width), op.output.host_write::<f32>()?);
    all_below("gather_rows: index", &indices, table.rows)?;
    let groups = output.chunks_mut(height * op.width).zip(indices.chunks(height));
    threads.for_each(groups, |_, (output, indices)| {
        for (row, &index) in output.chunks_exact_mut(op.width).zip(indices) {
            match op.store {
                Store::Overwrite => row.copy_from_slice(table.row(index as usize)),
                Store::Add => add(row, table.row(index as usize)),
            }
        }
    });
    Ok(())
}

pub fn scatter_add(threads: &mut Threads, op: ScatterAddRows<'_>) -> Result<()> {
    op.validate()?;
    let (input, indices) = (op.input.host_read()?, op.indices.host_read::<u32>()?);
    let (input, indices) = (Matrix::new(&input, op.width), &*indices);
    let mut table = op.table.host_write()?;
    let table = MatrixMut::new(&mut table, op.width);
    all_below("scatter_add_rows: index", indices, table.rows().len())?;
    let width = if threads.threads() == 1 { op.width } else { SCATTER_COLUMNS };
    threads.for_each(table.column_blocks(width), |_, mut table| {
        let columns = table.columns();
        for (row, &index) in indices.iter().enumerate() {
            add(table.row(index as usize), &input.row(row)[columns.clone()]);
        }
    });
    Ok(())
}

pub fn dropout(
    simd: impl Simd,
    threads: &mut Threads,
    values: &Buffer,
    width: usize,
    dropout: Dropout<'_>,
) -> Result<()> {
    let height = group_height(dropout.validate(values, width)?, width);
    let (mut values, origins) = (values.host_write()?, dropout.origins.host_read()?);
    let masks = &Masks::new(Some(dropout), Some(&origins));
    threads.for_each(MatrixMut::new(&mut values, width).row_blocks(height), |_, mut group| {
        simd.vectorize(
            #[inline(always)]
            move || {
                for (index, row) in group.rows().enumerate() {
                    masks.row(row, 0).apply(group.row(index), 1.0);
                }
            },
        );
    });
    Ok(())
}
