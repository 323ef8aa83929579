//! Linear layers.

use std::fmt;

use super::Activation::{self, GeluErf, GeluTanh, Relu, Tanh};
use super::scalar::{add_scaled, dot, read, row, write};
use super::*;
use crate::case::{ROWS, TOKENS};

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
    pub bias: &'a Buffer,
    /// The activation, and `[rows, outputs]` that receives its argument.
    pub activation: Option<(Activation, &'a Buffer)>,
    /// `[rows, outputs]`
    pub output: &'a Buffer,
}

impl Operation for Linear<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("linear");
        let LinearShape { rows, outputs, .. } = self.shape;
        self.shape.check(&check, self.input, self.weight)?;
        check.shape("bias", self.bias, &[outputs])?;
        check.optional("the activation's argument", self.activation.unzip().1, &[rows, outputs])?;
        check.shape("output", self.output, &[rows, outputs])
    }

    fn reference(self) -> Result<()> {
        let mut output =
            self.shape.apply(&read(self.input)?, &read(self.weight)?, &read(self.bias)?);
        if let Some((activation, argument)) = self.activation {
            write(argument, Store::Overwrite, &output)?;
            output = output.iter().map(|&x| activation.reference(x).0).collect();
        }
        write(self.output, Store::Overwrite, &output)
    }
}

/// `weight_grad` and `bias_grad` are `f32`.
#[derive(Clone, Copy)]
pub struct LinearBackward<'a> {
    pub shape: LinearShape,
    pub input: &'a Buffer,
    pub weight: &'a Buffer,
    /// As the forward pass left it.
    pub activation: Option<(Activation, &'a Buffer)>,
    /// Used as scratch when there is an activation.
    pub output_grad: &'a Buffer,
    pub input_grad: &'a Buffer,
    pub input_grad_store: Store,
    pub weight_grad: &'a Buffer,
    pub bias_grad: &'a Buffer,
}

impl Operation for LinearBackward<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("linear_backward");
        let LinearShape { rows, inputs, outputs } = self.shape;
        self.shape.check(&check, self.input, self.weight)?;
        check.optional("the activation's argument", self.activation.unzip().1, &[rows, outputs])?;
        check.shape("output_grad", self.output_grad, &[rows, outputs])?;
        check.shape("input_grad", self.input_grad, &[rows, inputs])?;
        check.shape("weight_grad", self.weight_grad, &[outputs, inputs])?;
        check.shape("bias_grad", self.bias_grad, &[outputs])
    }

    fn reference(self) -> Result<()> {
        let mut output_grad = read(self.output_grad)?;
        if let Some((activation, argument)) = self.activation {
            for (grad, x) in output_grad.iter_mut().zip(read(argument)?) {
                *grad *= activation.reference(x).1;
            }
            // Other backends overwrite it, so a caller that reads it again must fail here too.
            write(self.output_grad, Store::Overwrite, &output_grad)?;
        }
        let [input_grad, weight_grad, bias_grad] =
            self.shape.grads(&read(self.input)?, &read(self.weight)?, &output_grad);
        write(self.input_grad, self.input_grad_store, &input_grad)?;
        write(self.weight_grad, Store::Add, &weight_grad)?;
        write(self.bias_grad, Store::Add, &bias_grad)
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    use Data::{Large, Plain};
    use Store::{Add, Overwrite};
    let shape = |rows, inputs, outputs| LinearShape { rows, inputs, outputs };
    let both = |(shape, activation, store, data)| {
        [forward(shape, activation, data), backward(shape, activation, store, data)]
    };
    match depth {
        Depth::Quick => {
            let mut all = Vec::new();
            for shape in [shape(7, 11, 19), shape(7, 8, 24)] {
                all.push(backward(shape, None, Add, Plain));
                for activation in [None, Some(GeluErf), Some(GeluTanh), Some(Relu), Some(Tanh)] {
                    all.extend(both((shape, activation, Overwrite, Plain)));
                }
            }
            all
        }
        Depth::Full => {
            let layers = [
                (shape(0, 8, 8), Some(GeluErf), Overwrite, Plain),
                (shape(1, 1, 1), None, Overwrite, Plain),
                (shape(1, 64, 2), Some(Tanh), Add, Plain),
                (shape(48, 32, 64), None, Overwrite, Plain),
                (shape(35, 24, 1048), Some(GeluErf), Add, Plain),
                (shape(133, 16, 40), Some(GeluTanh), Add, Plain),
                (shape(67, 52, 131), Some(GeluErf), Add, Plain),
                (shape(530, 9, 21), Some(GeluTanh), Overwrite, Plain),
                (shape(5, 1100, 18), Some(GeluErf), Overwrite, Plain),
                (shape(13, 17, 1100), Some(Relu), Overwrite, Plain),
                (shape(3, 5, 70), Some(GeluErf), Add, Large),
                (shape(3, 5, 70), Some(GeluTanh), Add, Large),
                (shape(3, 5, 70), Some(Tanh), Add, Large),
            ];
            layers.into_iter().flat_map(both).collect()
        }
        Depth::Production => {
            let layers = [
                (shape(TOKENS, 768, 768), None, Overwrite, Plain),
                (shape(ROWS, 768, 2304), None, Add, Plain),
                (shape(ROWS, 768, 3072), Some(GeluErf), Add, Plain),
                (shape(ROWS, 1024, 4096), Some(GeluTanh), Add, Plain),
                (shape(ROWS, 3072, 768), None, Overwrite, Plain),
            ];
            layers.into_iter().flat_map(both).collect()
        }
    }
}

pub fn forward(shape: LinearShape, activation: Option<Activation>, data: Data) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    case(format!("linear {shape} activation={activation:?}"), move |trial| {
        let input = &trial.input("input", rows * inputs, 2.0)?;
        let weight = &trial.input("weight", outputs * inputs, 2.0 / (inputs as f32).sqrt())?;
        let spread = if data == Data::Large { 200.0 } else { 1.0 };
        let bias = &trial.input("bias", outputs, spread)?;
        // The product may be stored before it gets its bias, and again before the activation.
        let argument = &trial.output("argument", Expect::Rounded(2), rows * outputs)?;
        let output = &trial.output("output", Expect::Rounded(3), rows * outputs)?;
        let activation = activation.map(|activation| (activation, argument));
        trial.backend.linear(Linear { shape, input, weight, bias, activation, output })
    })
    .with(data)
}

pub fn backward(
    shape: LinearShape,
    activation: Option<Activation>,
    store: Store,
    data: Data,
) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    let variant = format!("activation={activation:?} store={store:?}");
    case(format!("linear_backward {shape} {variant}"), move |trial| {
        let spread = if data == Data::Large { 200.0 } else { 3.0 };
        let argument = &trial.input("argument", rows * outputs, spread)?;
        // Without an activation nothing is rounded on the way, which shows that sums are in `f32`.
        let [afterwards, of_input, of_weight] = match activation {
            Some(_) => [Expect::Scratch, Expect::Rounded(3), Expect::Rounded(3)],
            None => [Expect::Exact, Expect::Rounded(2), Expect::Close],
        };
        let op = LinearBackward {
            shape,
            input: &trial.input("input", rows * inputs, 1.0)?,
            weight: &trial.input("weight", outputs * inputs, 1.0)?,
            activation: activation.map(|activation| (activation, argument)),
            output_grad: &trial.random("output_grad", afterwards, rows * outputs, 1.0)?,
            input_grad: &trial.stored("input_grad", of_input, rows * inputs, store)?,
            input_grad_store: store,
            weight_grad: &trial.f32_random("weight_grad", of_weight, outputs * inputs, 1.0)?,
            bias_grad: &trial.f32_updated("bias_grad", outputs, 1.0)?,
        };
        trial.backend.linear_backward(op)
    })
    .with(data)
}
