//! LayerNorm and RMSNorm, with the dropout and the residual that precede them.

mod cases;

pub use self::cases::Norm;
pub(super) use self::cases::cases;
use super::scalar::{add_column_sums, add_scaled, dot, dropped, read, row, write};
use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    /// Like LayerNorm, but it takes the mean to be 0.
    Rms,
}

impl NormKind {
    fn mean(self, values: &[f64]) -> f64 {
        match self {
            Self::Layer => values.iter().sum::<f64>() / values.len() as f64,
            Self::Rms => 0.0,
        }
    }

    /// Normalises one row in place, and returns its inverse deviation.
    pub(super) fn normalise(self, values: &mut [f64], epsilon: f32) -> f64 {
        let mean = self.mean(values);
        values.iter_mut().for_each(|value| *value -= mean);
        let variance = dot(values, values) / values.len() as f64;
        let inverse_deviation = 1.0 / (variance + f64::from(epsilon)).sqrt();
        values.iter_mut().for_each(|value| *value *= inverse_deviation);
        inverse_deviation
    }

    /// Turns the gradient of one row's output into that of its input, and adds to the gain's.
    pub(super) fn propagate(
        self,
        grad: &mut [f64],
        (normalised, inverse_deviation): (&[f64], f64),
        gain: &[f64],
        gain_grad: &mut [f64],
    ) {
        for c in 0..grad.len() {
            gain_grad[c] += grad[c] * normalised[c];
            grad[c] *= gain[c];
        }
        let mean = self.mean(grad);
        let projection = dot(grad, normalised) / grad.len() as f64;
        for (grad, value) in grad.iter_mut().zip(normalised) {
            *grad = inverse_deviation * (*grad - mean - value * projection);
        }
    }
}

/// `output = norm(dropout(input) + residual)`. `gain`, `bias` and `inverse_deviation` are
/// `f32`.
#[derive(Clone, Copy)]
pub struct AddNorm<'a> {
    pub kind: NormKind,
    pub width: usize,
    pub epsilon: f32,
    /// `[rows, width]`. It is overwritten with the normalised rows, before gain and bias.
    pub input: &'a Buffer,
    pub dropout: Option<Dropout<'a>>,
    /// `[rows, width]`
    pub residual: Option<&'a Buffer>,
    /// `[rows, width]`, receives `dropout(input) + residual`: the stream of a pre-norm model.
    pub sum: Option<&'a Buffer>,
    /// `[width]`
    pub gain: &'a Buffer,
    /// `[width]`
    pub bias: Option<&'a Buffer>,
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
        check.optional("bias", self.bias, &[width])?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows])?;
        check.shape("output", self.output, &[rows, width])
    }

    fn reference(self) -> Result<()> {
        let gain = read(self.gain)?;
        let bias = self.bias.map_or_else(|| Ok(vec![0.0; self.width]), read)?;
        let mut sums = dropped(&read(self.input)?, self.width, self.dropout)?;
        if let Some(residual) = self.residual {
            add_scaled(&mut sums, 1.0, &read(residual)?);
        }
        if let Some(sum) = self.sum {
            write(sum, Store::Overwrite, &sums)?;
        }
        let mut inverse_deviations = Vec::new();
        let mut output = Vec::new();
        for values in sums.chunks_mut(self.width) {
            inverse_deviations.push(self.kind.normalise(values, self.epsilon));
            output.extend((0..self.width).map(|c| values[c] * gain[c] + bias[c]));
        }
        write(self.input, Store::Overwrite, &sums)?;
        write(self.inverse_deviation, Store::Overwrite, &inverse_deviations)?;
        write(self.output, Store::Overwrite, &output)
    }
}

/// `inverse_deviation`, `gain` and the gradients of parameters are `f32`.
#[derive(Clone, Copy)]
pub struct AddNormBackward<'a> {
    pub kind: NormKind,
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
    /// Given exactly when there is a bias.
    pub bias_grad: Option<&'a Buffer>,
    /// `[width]`, the gradient of the bias of the layer that made the input. Each row of
    /// `input_grad` is added to it.
    pub input_bias_grad: Option<&'a Buffer>,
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
        check.optional("bias_grad", self.bias_grad, &[width])?;
        check.optional("input_bias_grad", self.input_bias_grad, &[width])
    }

    fn reference(self) -> Result<()> {
        let width = self.width;
        let normalised = read(self.normalised)?;
        let inverse_deviations = read(self.inverse_deviation)?;
        let gain = read(self.gain)?;
        let mut gain_grad = vec![0.0; width];
        let mut bias_grad = vec![0.0; width];
        let mut sum_grad = read(self.grad)?;
        for (r, grad) in sum_grad.chunks_mut(width).enumerate() {
            add_scaled(&mut bias_grad, 1.0, grad);
            let saved = (row(&normalised, width, r), inverse_deviations[r]);
            self.kind.propagate(grad, saved, &gain, &mut gain_grad);
        }
        if let Some(later) = self.sum_grad {
            add_scaled(&mut sum_grad, 1.0, &read(later)?);
        }
        write(self.grad, Store::Overwrite, &sum_grad)?;
        let input_grad = dropped(&sum_grad, width, self.dropout)?;
        write(self.input_grad, Store::Overwrite, &input_grad)?;
        add_column_sums(&input_grad, self.input_bias_grad)?;
        write(self.gain_grad, Store::Add, &gain_grad)?;
        self.bias_grad.map_or(Ok(()), |buffer| write(buffer, Store::Add, &bias_grad))
    }
}
