//! What each operation means, in plain scalar code that computes in `f64`. It is the standard that
//! the other backends are held to, and far too slow to train with.

mod attention;
mod linear;
mod norm;
mod optimizer;

use anyhow::Result;

use crate::ops::{
    AdamUpdate, AddNorm, AddNormBackward, Attention, AttentionBackward, Classify, GatherRows,
    LambUpdate, Linear, LinearBackward, ScatterAddRows, Store,
};
use crate::validate::all_below;
use crate::{Backend, Buffer, Dropout, HostStorage, Limits};
pub(crate) use linear::activate;

/// Unlike the other backends, it allocates as it goes.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Reference {}

impl Backend for Reference {
    fn description(&self) -> String {
        "scalar reference".into()
    }

    fn memory_bytes(&self) -> Option<u64> {
        None
    }

    fn scratch_bytes(&self, _: &Limits) -> u64 {
        0
    }

    fn reserve(&mut self, _: &Limits) -> Result<()> {
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        HostStorage::allocate(len)
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        HostStorage::upload(from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        HostStorage::download(from, to)
    }

    fn zero(&mut self, buffer: &Buffer) -> Result<()> {
        buffer.host_write::<f32>()?.fill(0.0);
        Ok(())
    }

    fn gather_rows(&mut self, op: GatherRows<'_>) -> Result<()> {
        op.validate()?;
        let (table, indices) = (read(op.table)?, op.indices.host_read::<u32>()?);
        all_below("gather_rows: index", &indices, table.len() / op.width)?;
        let rows = indices.iter().flat_map(|&index| row(&table, op.width, index as usize));
        write(op.output, op.store, &rows.copied().collect::<Vec<_>>())
    }

    fn scatter_add_rows(&mut self, op: ScatterAddRows<'_>) -> Result<()> {
        op.validate()?;
        let (input, indices) = (read(op.input)?, op.indices.host_read::<u32>()?);
        all_below("scatter_add_rows: index", &indices, op.table.len() / op.width)?;
        let mut sums = vec![0.0; op.table.len()];
        for (values, &index) in input.chunks(op.width).zip(indices.iter()) {
            add_scaled(&mut sums[index as usize * op.width..], 1.0, values);
        }
        write(op.table, Store::Add, &sums)
    }

    fn dropout(&mut self, values: &Buffer, width: usize, dropout: Dropout<'_>) -> Result<()> {
        dropout.validate(values, width)?;
        write(values, Store::Overwrite, &dropped(&read(values)?, width, Some(dropout))?)
    }

    fn linear(&mut self, op: Linear<'_>) -> Result<()> {
        linear::forward(op)
    }

    fn linear_backward(&mut self, op: LinearBackward<'_>) -> Result<()> {
        linear::backward(op)
    }

    fn add_norm(&mut self, op: AddNorm<'_>) -> Result<()> {
        norm::forward(op)
    }

    fn add_norm_backward(&mut self, op: AddNormBackward<'_>) -> Result<()> {
        norm::backward(op)
    }

    fn attention(&mut self, op: Attention<'_>) -> Result<()> {
        attention::forward(op)
    }

    fn attention_backward(&mut self, op: AttentionBackward<'_>) -> Result<()> {
        attention::backward(op)
    }

    fn classify(&mut self, op: Classify<'_>) -> Result<()> {
        linear::classify(op)
    }

    fn sum_of_squares(&mut self, values: &Buffer) -> Result<f64> {
        let values = read(values)?;
        Ok(dot(&values, &values))
    }

    fn adam_update(&mut self, op: AdamUpdate<'_>) -> Result<()> {
        optimizer::adam(op)
    }

    fn lamb_update(&mut self, op: LambUpdate<'_>) -> Result<()> {
        optimizer::lamb(op)
    }
}

fn read(buffer: &Buffer) -> Result<Vec<f64>> {
    Ok(buffer.host_read::<f32>()?.iter().map(|&value| value.into()).collect())
}

fn write(buffer: &Buffer, store: Store, values: &[f64]) -> Result<()> {
    for (element, &value) in buffer.host_write::<f32>()?.iter_mut().zip(values) {
        *element = match store {
            Store::Overwrite => value as f32,
            Store::Add => (f64::from(*element) + value) as f32,
        };
    }
    Ok(())
}

fn row(matrix: &[f64], width: usize, index: usize) -> &[f64] {
    &matrix[index * width..][..width]
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// Adds `factor · values` to the first elements of `sums`.
fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

fn log_sum_exp(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln()
}

/// What dropout multiplies each column of a row by.
fn mask(dropout: Option<Dropout<'_>>, row: usize, head: usize, width: usize) -> Result<Vec<f64>> {
    let Some(dropout) = dropout else { return Ok(vec![1.0; width]) };
    let origins = dropout.origins.host_read::<u32>()?;
    let mask = dropout.row(origins[2 * row], origins[2 * row + 1], head as u32);
    let kept = (0..width as u32).map(|column| mask.bits(column) >= dropout.threshold());
    Ok(kept.map(|kept| if kept { dropout.scale().into() } else { 0.0 }).collect())
}

fn dropped(values: &[f64], width: usize, dropout: Option<Dropout<'_>>) -> Result<Vec<f64>> {
    let mut result = Vec::new();
    for (index, row) in values.chunks(width).enumerate() {
        let mask = mask(dropout, index, 0, width)?;
        result.extend(row.iter().zip(mask).map(|(value, factor)| value * factor));
    }
    Ok(result)
}
