//! Linear layers, their activations, and the classifier.

use std::f64::consts::{FRAC_2_PI, PI, SQRT_2};

use anyhow::Result;

use super::{add_scaled, dot, log_sum_exp, read, row, write};
use crate::Buffer;
use crate::ops::{Activation, Classify, Linear, LinearBackward, LinearShape, Store};
use crate::validate::all_below;

/// The activation's value and slope at `x`.
pub fn activate(activation: Activation, x: f64) -> (f64, f64) {
    match activation {
        Activation::GeluErf => {
            let below = 0.5 * libm::erfc(-x / SQRT_2);
            let density = (-0.5 * x * x).exp() / (2.0 * PI).sqrt();
            (x * below, below + x * density)
        }
        Activation::GeluTanh => {
            let tanh = (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh();
            let inner_slope = FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
            let below = 0.5 * (1.0 + tanh);
            (x * below, below + 0.5 * x * (1.0 - tanh * tanh) * inner_slope)
        }
        Activation::Relu if x <= 0.0 => (0.0, 0.0),
        Activation::Relu => (x, 1.0),
        Activation::Tanh => (x.tanh(), 1.0 - x.tanh().powi(2)),
    }
}

struct Layer {
    shape: LinearShape,
    input: Vec<f64>,
    weight: Vec<f64>,
}

struct Grads {
    input: Vec<f64>,
    weight: Vec<f64>,
    bias: Vec<f64>,
}

impl Layer {
    fn new(shape: LinearShape, input: &Buffer, weight: &Buffer) -> Result<Self> {
        Ok(Self { shape, input: read(input)?, weight: read(weight)? })
    }

    fn apply(&self, bias: &[f64]) -> Vec<f64> {
        let mut output = Vec::new();
        for input in self.input.chunks(self.shape.inputs) {
            for (weight, bias) in self.weight.chunks(self.shape.inputs).zip(bias) {
                output.push(dot(input, weight) + bias);
            }
        }
        output
    }

    fn grads(&self, output_grad: &[f64]) -> Grads {
        let LinearShape { rows, inputs, outputs } = self.shape;
        let mut grads = Grads {
            input: vec![0.0; rows * inputs],
            weight: vec![0.0; outputs * inputs],
            bias: vec![0.0; outputs],
        };
        for r in 0..rows {
            for o in 0..outputs {
                let grad = output_grad[r * outputs + o];
                add_scaled(&mut grads.input[r * inputs..], grad, row(&self.weight, inputs, o));
                add_scaled(&mut grads.weight[o * inputs..], grad, row(&self.input, inputs, r));
                grads.bias[o] += grad;
            }
        }
        grads
    }
}

pub fn forward(op: Linear<'_>) -> Result<()> {
    op.validate()?;
    let mut output = Layer::new(op.shape, op.input, op.weight)?.apply(&read(op.bias)?);
    if let Some((activation, argument)) = op.activation {
        write(argument, Store::Overwrite, &output)?;
        output = output.iter().map(|&x| activate(activation, x).0).collect();
    }
    write(op.output, Store::Overwrite, &output)
}

pub fn backward(op: LinearBackward<'_>) -> Result<()> {
    op.validate()?;
    let mut output_grad = read(op.output_grad)?;
    if let Some((activation, argument)) = op.activation {
        for (grad, x) in output_grad.iter_mut().zip(read(argument)?) {
            *grad *= activate(activation, x).1;
        }
        // Other backends overwrite it, so a caller that reads it again must fail here too.
        write(op.output_grad, Store::Overwrite, &output_grad)?;
    }
    let grads = Layer::new(op.shape, op.input, op.weight)?.grads(&output_grad);
    write(op.input_grad, op.input_grad_store, &grads.input)?;
    write(op.weight_grad, Store::Add, &grads.weight)?;
    write(op.bias_grad, Store::Add, &grads.bias)
}

pub fn classify(op: Classify<'_>) -> Result<()> {
    op.validate()?;
    let (labels, row_weights) = (op.labels.host_read::<u32>()?, read(op.row_weights)?);
    all_below("classify: label", &labels, op.shape.outputs)?;
    let layer = Layer::new(op.shape, op.input, op.weight)?;
    let scale = op.grads.map_or(0.0, |grads| grads.scale.into());
    let (mut loss, mut correct, mut logit_grads) = (0.0, 0.0, Vec::new());
    let bias = op.bias.map_or_else(|| Ok(vec![0.0; op.shape.outputs]), read)?;
    for (r, logits) in layer.apply(&bias).chunks(op.shape.outputs).enumerate() {
        let (label, weight, total) = (labels[r] as usize, row_weights[r], log_sum_exp(logits));
        loss += weight * (total - logits[label]);
        if first_largest(logits) == label {
            correct += weight;
        }
        for (class, logit) in logits.iter().enumerate() {
            let target = f64::from(class == label);
            logit_grads.push(scale * weight * ((logit - total).exp() - target));
        }
    }
    write(op.totals, Store::Add, &[loss, correct])?;
    let Some(outputs) = op.grads else { return Ok(()) };
    let grads = layer.grads(&logit_grads);
    write(outputs.input_grad, Store::Overwrite, &grads.input)?;
    write(outputs.weight_grad, Store::Add, &grads.weight)?;
    outputs.bias_grad.map_or(Ok(()), |bias_grad| write(bias_grad, Store::Add, &grads.bias))
}

fn first_largest(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}
