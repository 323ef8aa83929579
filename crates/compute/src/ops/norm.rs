//! LayerNorm, with the dropout and the residual that precede it.

use super::scalar::{add_scaled, dot, dropped, read, row, write};
use super::*;
use crate::case::{ROUNDED_ONCE, ROWS};

/// `output = LayerNorm(dropout(input) + residual)`. `gain`, `bias` and `inverse_deviation` are
/// `f32`.
#[derive(Clone, Copy)]
pub struct AddNorm<'a> {
    pub width: usize,
    pub epsilon: f32,
    /// `[rows, width]`. It is overwritten with the normalised rows, before gain and bias.
    pub input: &'a Buffer,
    pub dropout: Option<Dropout<'a>>,
    /// `[rows, width]`
    pub residual: Option<&'a Buffer>,
    /// `[rows, width]`, receives `dropout(input) + residual`: the stream of a pre-LayerNorm model.
    pub sum: Option<&'a Buffer>,
    /// `[width]`
    pub gain: &'a Buffer,
    /// `[width]`
    pub bias: &'a Buffer,
    /// `[rows]`, receives `1 / √(variance + epsilon)`.
    pub inverse_deviation: &'a Buffer,
    /// `[rows, width]`
    pub output: &'a Buffer,
}

impl Operation for AddNorm<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("add_norm");
        let width = self.width;
        let rows = check.rows("input", self.input, width)?;
        check.dropout(self.dropout, rows)?;
        check.optional("residual", self.residual, &[rows, width])?;
        check.optional("sum", self.sum, &[rows, width])?;
        check.shape("gain", self.gain, &[width])?;
        check.shape("bias", self.bias, &[width])?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows])?;
        check.shape("output", self.output, &[rows, width])
    }

    fn reference(self) -> Result<()> {
        let gain = read(self.gain)?;
        let bias = read(self.bias)?;
        let count = self.width as f64;
        let mut sums = dropped(&read(self.input)?, self.width, self.dropout)?;
        if let Some(residual) = self.residual {
            add_scaled(&mut sums, 1.0, &read(residual)?);
        }
        if let Some(sum) = self.sum {
            write(sum, Store::Overwrite, &sums)?;
        }
        let mut normalised = Vec::new();
        let mut inverse_deviations = Vec::new();
        let mut output = Vec::new();
        for values in sums.chunks(self.width) {
            let mean = values.iter().sum::<f64>() / count;
            let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
            let inverse_deviation = 1.0 / (variance + f64::from(self.epsilon)).sqrt();
            inverse_deviations.push(inverse_deviation);
            for (column, value) in values.iter().enumerate() {
                let value = (value - mean) * inverse_deviation;
                normalised.push(value);
                output.push(value * gain[column] + bias[column]);
            }
        }
        write(self.input, Store::Overwrite, &normalised)?;
        write(self.inverse_deviation, Store::Overwrite, &inverse_deviations)?;
        write(self.output, Store::Overwrite, &output)
    }
}

/// `inverse_deviation`, `gain`, `gain_grad` and `bias_grad` are `f32`.
#[derive(Clone, Copy)]
pub struct AddNormBackward<'a> {
    pub width: usize,
    /// What the forward pass left in its `input`.
    pub normalised: &'a Buffer,
    pub inverse_deviation: &'a Buffer,
    pub dropout: Option<Dropout<'a>>,
    pub gain: &'a Buffer,
    /// Comes in as the output's gradient and leaves as the residual's.
    pub grad: &'a Buffer,
    /// What reaches the forward pass's `sum` from its later readers. It is added to `grad`.
    pub sum_grad: Option<&'a Buffer>,
    /// The residual's gradient with the dropout mask applied.
    pub input_grad: &'a Buffer,
    pub gain_grad: &'a Buffer,
    pub bias_grad: &'a Buffer,
}

impl Operation for AddNormBackward<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("add_norm_backward");
        let width = self.width;
        let rows = check.rows("normalised", self.normalised, width)?;
        check.dropout(self.dropout, rows)?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows])?;
        check.shape("gain", self.gain, &[width])?;
        check.shape("grad", self.grad, &[rows, width])?;
        check.optional("sum_grad", self.sum_grad, &[rows, width])?;
        check.shape("input_grad", self.input_grad, &[rows, width])?;
        check.shape("gain_grad", self.gain_grad, &[width])?;
        check.shape("bias_grad", self.bias_grad, &[width])
    }

    fn reference(self) -> Result<()> {
        let width = self.width;
        let count = self.width as f64;
        let normalised = read(self.normalised)?;
        let grad = read(self.grad)?;
        let gain = read(self.gain)?;
        let mut gain_grad = vec![0.0; width];
        let mut bias_grad = vec![0.0; width];
        let mut sum_grad = Vec::new();
        for (r, inverse_deviation) in read(self.inverse_deviation)?.into_iter().enumerate() {
            let normalised = row(&normalised, width, r);
            let grad = row(&grad, width, r);
            let scaled: Vec<f64> = grad.iter().zip(&gain).map(|(grad, gain)| grad * gain).collect();
            let mean = scaled.iter().sum::<f64>() / count;
            let projection = dot(&scaled, normalised) / count;
            for c in 0..width {
                gain_grad[c] += grad[c] * normalised[c];
                bias_grad[c] += grad[c];
                sum_grad.push(inverse_deviation * (scaled[c] - mean - normalised[c] * projection));
            }
        }
        if let Some(later) = self.sum_grad {
            add_scaled(&mut sum_grad, 1.0, &read(later)?);
        }
        write(self.grad, Store::Overwrite, &sum_grad)?;
        write(self.input_grad, Store::Overwrite, &dropped(&sum_grad, width, self.dropout)?)?;
        write(self.gain_grad, Store::Add, &gain_grad)?;
        write(self.bias_grad, Store::Add, &bias_grad)
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    let both = |norm: Norm| [norm.forward(Data::Plain), norm.backward()];
    let mut all = Vec::new();
    match depth {
        Depth::Quick => {
            for (width, on) in [(19, false), (19, true), (24, false), (24, true)] {
                all.extend(both(Norm {
                    dropout: on,
                    residual: on,
                    sum: !on,
                    ..Norm::new(7, width)
                }));
            }
        }
        Depth::Full => {
            for width in [130, 136] {
                let undropped = Norm { dropout: false, ..Norm::new(5, width) };
                all.push(undropped.forward(Data::Large));
                all.push(Norm { residual: false, ..undropped }.forward(Data::Ties));
            }
            for (rows, width) in [(0, 8), (3, 1100), (270, 26), (9, 776), (3, 1032)] {
                all.extend(both(Norm { sum: true, ..Norm::new(rows, width) }));
            }
            for (rows, width) in [(1, 3), (33, 64), (270, 8), (5, 1024)] {
                all.extend(both(Norm::new(rows, width)));
            }
        }
        Depth::Production => {
            for (width, sum) in [(768, false), (1024, false), (1280, true)] {
                all.extend(both(Norm { sum, ..Norm::new(ROWS, width) }));
            }
        }
    }
    all
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub rows: usize,
    pub width: usize,
    pub dropout: bool,
    pub residual: bool,
    /// As a pre-LayerNorm block calls it.
    pub sum: bool,
}

impl Norm {
    /// As BERT calls it in training.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, dropout: true, residual: true, sum: false }
    }

    fn describe(self) -> String {
        let Self { rows, width, dropout, sum, .. } = self;
        format!("rows={rows} width={width} dropout={dropout} sum={sum}")
    }

    pub fn forward(self, data: Data) -> Case {
        let Self { rows, width, dropout, residual, sum } = self;
        case(format!("add_norm {} residual={residual}", self.describe()), move |trial| {
            let mut input = trial.values(rows * width, 1.0);
            match data {
                Data::Plain => {}
                Data::Large => input.iter_mut().for_each(|value| *value += 200.0),
                Data::Ties => input.fill(0.0),
            }
            let origins = trial.origins(rows)?;
            let added = trial.input("residual", rows * width, 1.0)?;
            let kept = trial.output("sum", ROUNDED_ONCE, rows * width)?;
            let op = AddNorm {
                width,
                epsilon: 1e-3,
                input: &trial.tensor("input", ROUNDED_ONCE, &input)?,
                dropout: dropout.then(|| Trial::dropout(&origins)),
                residual: residual.then_some(&added),
                sum: sum.then_some(&kept),
                gain: &trial.f32_input("gain", width, 2.0)?,
                bias: &trial.f32_input("bias", width, 1.0)?,
                inverse_deviation: &trial.f32_output("inverse_deviation", rows)?,
                output: &trial.output("output", ROUNDED_ONCE, rows * width)?,
            };
            trial.backend.add_norm(op)
        })
        .with(data)
    }

    pub fn backward(self) -> Case {
        let Self { rows, width, dropout, sum, .. } = self;
        case(format!("add_norm_backward {}", self.describe()), move |trial| {
            let sum_grad = trial.input("sum_grad", rows * width, 1.0)?;
            let origins = trial.origins(rows)?;
            let op = AddNormBackward {
                width,
                normalised: &trial.input("normalised", rows * width, 1.7)?,
                inverse_deviation: &trial.f32_input("inverse_deviation", rows, 2.0)?,
                dropout: dropout.then(|| Trial::dropout(&origins)),
                gain: &trial.f32_input("gain", width, 2.0)?,
                grad: &trial.random("grad", ROUNDED_ONCE, rows * width, 1.0)?,
                sum_grad: sum.then_some(&sum_grad),
                input_grad: &trial.output("input_grad", ROUNDED_ONCE, rows * width)?,
                gain_grad: &trial.f32_updated("gain_grad", width, 1.0)?,
                bias_grad: &trial.f32_updated("bias_grad", width, 1.0)?,
            };
            trial.backend.add_norm_backward(op)
        })
    }
}
