//! Layer normalisation, with the dropout and residual that precede it.

use anyhow::Result;

use super::{add_scaled, dot, dropped, read, row, write};
use crate::ops::{AddNorm, AddNormBackward, Store};

pub fn forward(op: AddNorm<'_>) -> Result<()> {
    op.validate()?;
    let (gain, bias, count) = (read(op.gain)?, read(op.bias)?, op.width as f64);
    let mut sums = dropped(&read(op.input)?, op.width, op.dropout)?;
    if let Some(residual) = op.residual {
        add_scaled(&mut sums, 1.0, &read(residual)?);
    }
    if let Some(sum) = op.sum {
        write(sum, Store::Overwrite, &sums)?;
    }
    let (mut normalised, mut inverse_deviations, mut output) = (Vec::new(), Vec::new(), Vec::new());
    for values in sums.chunks(op.width) {
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        let inverse_deviation = 1.0 / (variance + f64::from(op.epsilon)).sqrt();
        inverse_deviations.push(inverse_deviation);
        for (column, value) in values.iter().enumerate() {
            let value = (value - mean) * inverse_deviation;
            normalised.push(value);
            output.push(value * gain[column] + bias[column]);
        }
    }
    write(op.input, Store::Overwrite, &normalised)?;
    write(op.inverse_deviation, Store::Overwrite, &inverse_deviations)?;
    write(op.output, Store::Overwrite, &output)
}

pub fn backward(op: AddNormBackward<'_>) -> Result<()> {
    op.validate()?;
    let (width, count) = (op.width, op.width as f64);
    let (normalised, grad, gain) = (read(op.normalised)?, read(op.grad)?, read(op.gain)?);
    let (mut gain_grad, mut bias_grad) = (vec![0.0; width], vec![0.0; width]);
    let mut sum_grad = Vec::new();
    for (r, inverse_deviation) in read(op.inverse_deviation)?.into_iter().enumerate() {
        let (normalised, grad) = (row(&normalised, width, r), row(&grad, width, r));
        let scaled: Vec<f64> = grad.iter().zip(&gain).map(|(grad, gain)| grad * gain).collect();
        let mean = scaled.iter().sum::<f64>() / count;
        let projection = dot(&scaled, normalised) / count;
        for c in 0..width {
            gain_grad[c] += grad[c] * normalised[c];
            bias_grad[c] += grad[c];
            sum_grad.push(inverse_deviation * (scaled[c] - mean - normalised[c] * projection));
        }
    }
    if let Some(later) = op.sum_grad {
        add_scaled(&mut sum_grad, 1.0, &read(later)?);
    }
    write(op.grad, Store::Overwrite, &sum_grad)?;
    write(op.input_grad, Store::Overwrite, &dropped(&sum_grad, width, op.dropout)?)?;
    write(op.gain_grad, Store::Add, &gain_grad)?;
    write(op.bias_grad, Store::Add, &bias_grad)
}
