//! Linear layers.

mod cases;

use std::fmt;

pub use self::cases::Dense;
pub(super) use self::cases::cases;
use super::scalar::{add_column_sums, add_scaled, dot, read, row, write};
use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinearShape {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl LinearShape {
    pub(super) fn check(self, check: &Check, input: &Buffer, weight: &Buffer) -> Result<()> {
        ensure!(self.inputs > 0 && self.outputs > 0, "{}: {self:?} has no columns", check.0);
        check.shape("input", input, &[self.rows, self.inputs])?;
        check.shape("weight", weight, &[self.outputs, self.inputs])
    }

    /// Returns the width of the output.
    fn check_activation(
        self,
        check: &Check,
        activation: Option<(Activation, &Buffer)>,
        gated: bool,
    ) -> Result<usize> {
        let Self { rows, outputs, .. } = self;
        check.optional("the activation's argument", activation.unzip().1, &[rows, outputs])?;
        let has_halves = activation.is_some() && outputs.is_multiple_of(2);
        ensure!(!gated || has_halves, "{}: a gate needs an activation and two halves", check.0);
        Ok(if gated { outputs / 2 } else { outputs })
    }

    /// `input · weightᵀ + bias`
    pub(super) fn apply(self, input: &[f64], weight: &[f64], bias: &[f64]) -> Vec<f64> {
        let mut output = Vec::new();
        for input in input.chunks(self.inputs) {
            for (weight, bias) in weight.chunks(self.inputs).zip(bias) {
                output.push(dot(input, weight) + bias);
            }
        }
        output
    }

    /// The gradients of the input, the weight and the bias.
    pub(super) fn grads(self, input: &[f64], weight: &[f64], output_grad: &[f64]) -> [Vec<f64>; 3] {
        let Self { rows, inputs, outputs } = self;
        let mut input_grad = vec![0.0; rows * inputs];
        let mut weight_grad = vec![0.0; outputs * inputs];
        let mut bias_grad = vec![0.0; outputs];
        for r in 0..rows {
            for o in 0..outputs {
                let grad = output_grad[r * outputs + o];
                add_scaled(&mut input_grad[r * inputs..], grad, row(weight, inputs, o));
                add_scaled(&mut weight_grad[o * inputs..], grad, row(input, inputs, r));
                bias_grad[o] += grad;
            }
        }
        [input_grad, weight_grad, bias_grad]
    }
}

impl fmt::Display for LinearShape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rows={} inputs={} outputs={}", self.rows, self.inputs, self.outputs)
    }
}

/// `output = activation(input · weightᵀ + bias)`
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub shape: LinearShape,
    /// `[rows, inputs]`
    pub input: &'a Buffer,
    /// `[outputs, inputs]`
    pub weight: &'a Buffer,
    /// `[outputs]`
    pub bias: Option<&'a Buffer>,
    /// The activation, and `[rows, outputs]` that receives its argument.
    pub activation: Option<(Activation, &'a Buffer)>,
    /// Whether the output is the activation of the argument's first half times its second half, as
    /// in SwiGLU.
    pub gated: bool,
    /// `[rows, outputs]`, or half as wide if it is gated.
    pub output: &'a Buffer,
}

impl Operation for Linear<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("linear");
        let LinearShape { rows, outputs, .. } = self.shape;
        self.shape.check(&check, self.input, self.weight)?;
        check.optional("bias", self.bias, &[outputs])?;
        let width = self.shape.check_activation(&check, self.activation, self.gated)?;
        check.shape("output", self.output, &[rows, width])
    }

    fn reference(self) -> Result<()> {
        let outputs = self.shape.outputs;
        let bias = self.bias.map_or_else(|| Ok(vec![0.0; outputs]), read)?;
        let mut output = self.shape.apply(&read(self.input)?, &read(self.weight)?, &bias);
        if let Some((activation, argument)) = self.activation {
            write(argument, Store::Overwrite, &output)?;
            output = if self.gated {
                let halves = output.chunks(outputs).map(|row| row.split_at(outputs / 2));
                let pairs = halves.flat_map(|(gates, values)| gates.iter().zip(values));
                pairs.map(|(&gate, value)| activation.reference(gate).0 * value).collect()
            } else {
                output.iter().map(|&x| activation.reference(x).0).collect()
            };
        }
        write(self.output, Store::Overwrite, &output)
    }
}

/// The gradients of weights and biases are `f32`.
#[derive(Clone, Copy)]
pub struct LinearBackward<'a> {
    pub shape: LinearShape,
    pub input: &'a Buffer,
    pub weight: &'a Buffer,
    /// As the forward pass left it. A gate's argument is used as scratch.
    pub activation: Option<(Activation, &'a Buffer)>,
    pub gated: bool,
    /// Used as scratch when there is an activation.
    pub output_grad: &'a Buffer,
    pub input_grad: &'a Buffer,
    pub input_grad_store: Store,
    pub weight_grad: &'a Buffer,
    /// `None` without a bias, or if a later operation has added to it already.
    pub bias_grad: Option<&'a Buffer>,
    /// The activation that made `input`, and its argument. `input_grad` is then overwritten with
    /// the gradient of that argument, and the layer before goes back as if it had no activation.
    pub input_activation: Option<(Activation, &'a Buffer)>,
    /// `[inputs]`, the gradient of that layer's bias. It is given only with `input_activation`.
    pub input_bias_grad: Option<&'a Buffer>,
}

impl Operation for LinearBackward<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("linear_backward");
        let LinearShape { rows, inputs, outputs } = self.shape;
        self.shape.check(&check, self.input, self.weight)?;
        let width = self.shape.check_activation(&check, self.activation, self.gated)?;
        check.shape("output_grad", self.output_grad, &[rows, width])?;
        check.shape("input_grad", self.input_grad, &[rows, inputs])?;
        check.shape("weight_grad", self.weight_grad, &[outputs, inputs])?;
        check.optional("bias_grad", self.bias_grad, &[outputs])?;
        check.optional("the input's argument", self.input_activation.unzip().1, &[rows, inputs])?;
        match self.input_activation {
            Some(_) => ensure!(
                self.input_grad_store == Store::Overwrite,
                "linear_backward: a gradient that is added to cannot go through an activation"
            ),
            None => ensure!(
                self.input_bias_grad.is_none(),
                "linear_backward: input_bias_grad needs input_activation"
            ),
        }
        check.optional("input_bias_grad", self.input_bias_grad, &[inputs])
    }

    fn reference(self) -> Result<()> {
        let mut output_grad = read(self.output_grad)?;
        if let Some((activation, argument)) = self.activation {
            let arguments = read(argument)?;
            if self.gated {
                output_grad = gate_grads(activation, &arguments, &output_grad, self.shape.outputs);
            } else {
                apply_slopes(activation, &arguments, &mut output_grad);
            }
            // Other backends overwrite it, so a caller that reads it again must fail here too.
            let scratch = if self.gated { argument } else { self.output_grad };
            write(scratch, Store::Overwrite, &output_grad)?;
        }
        let [mut input_grad, weight_grad, bias_grad] =
            self.shape.grads(&read(self.input)?, &read(self.weight)?, &output_grad);
        if let Some((activation, argument)) = self.input_activation {
            apply_slopes(activation, &read(argument)?, &mut input_grad);
        }
        add_column_sums(&input_grad, self.input_bias_grad)?;
        write(self.input_grad, self.input_grad_store, &input_grad)?;
        write(self.weight_grad, Store::Add, &weight_grad)?;
        self.bias_grad.map_or(Ok(()), |buffer| write(buffer, Store::Add, &bias_grad))
    }
}

fn apply_slopes(activation: Activation, arguments: &[f64], grads: &mut [f64]) {
    grads.iter_mut().zip(arguments).for_each(|(grad, &x)| *grad *= activation.reference(x).1);
}

/// The gradient of a gate's `arguments`, which are rows of `width`, from that of its output.
fn gate_grads(activation: Activation, arguments: &[f64], grads: &[f64], width: usize) -> Vec<f64> {
    let half = width / 2;
    let mut result = vec![0.0; arguments.len()];
    for (index, grad) in grads.iter().enumerate() {
        let gate = index / half * width + index % half;
        let (activated, slope) = activation.reference(arguments[gate]);
        result[gate] = grad * arguments[gate + half] * slope;
        result[gate + half] = grad * activated;
    }
    result
}
