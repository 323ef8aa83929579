//! What the references are written with. They compute in `f64`.

use anyhow::Result;

use super::Store;
use crate::{Buffer, Dropout};

pub fn read(buffer: &Buffer) -> Result<Vec<f64>> {
    Ok(buffer.host_read::<f32>()?.iter().map(|&value| value.into()).collect())
}

pub fn write(buffer: &Buffer, store: Store, values: &[f64]) -> Result<()> {
    for (element, &value) in buffer.host_write::<f32>()?.iter_mut().zip(values) {
        *element = match store {
            Store::Overwrite => value as f32,
            Store::Add => (f64::from(*element) + value) as f32,
        };
    }
    Ok(())
}

pub fn row(matrix: &[f64], width: usize, index: usize) -> &[f64] {
    &matrix[index * width..][..width]
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// Adds `factor · values` to the first elements of `sums`.
pub fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

pub fn log_sum_exp(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln()
}

/// What dropout multiplies each column of a row by.
pub fn mask(
    dropout: Option<Dropout<'_>>,
    row: usize,
    head: usize,
    width: usize,
) -> Result<Vec<f64>> {
    let Some(dropout) = dropout else { return Ok(vec![1.0; width]) };
    let origins = dropout.origins.host_read::<u32>()?;
    let mask = dropout.row(origins[2 * row], origins[2 * row + 1], head as u32);
    let kept = (0..width as u32).map(|column| mask.bits(column) >= dropout.threshold());
    Ok(kept.map(|kept| if kept { dropout.scale().into() } else { 0.0 }).collect())
}

pub fn dropped(values: &[f64], width: usize, dropout: Option<Dropout<'_>>) -> Result<Vec<f64>> {
    let mut result = Vec::new();
    for (index, row) in values.chunks(width).enumerate() {
        let mask = mask(dropout, index, 0, width)?;
        result.extend(row.iter().zip(mask).map(|(value, factor)| value * factor));
    }
    Ok(result)
}

/// Adds every row of `matrix` to `sums`, if that is given.
pub fn add_column_sums(matrix: &[f64], sums: Option<&Buffer>) -> Result<()> {
    let Some(sums) = sums else { return Ok(()) };
    let mut totals = vec![0.0; sums.len()];
    matrix.chunks(sums.len()).for_each(|row| add_scaled(&mut totals, 1.0, row));
    write(sums, Store::Add, &totals)
}
