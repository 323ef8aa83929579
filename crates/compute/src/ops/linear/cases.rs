//! The conformance cases of linear layers.

use crate::case::{ROWS, TOKENS};
use crate::ops::Activation::{GeluErf, GeluTanh, Relu, Silu, Tanh};
use crate::ops::*;

pub fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    use Data::{Large, Plain};
    use Store::{Add, Overwrite};
    let both =
        |(layer, store, data): (Dense, _, _)| [layer.forward(data), layer.backward(store, data)];
    match depth {
        Depth::Quick => {
            let mut all = Vec::new();
            for layer in [Dense::new(7, 11, 19), Dense::new(7, 8, 24)] {
                all.push(layer.backward(Add, Plain));
                all.extend(both((layer, Overwrite, Plain)));
                all.extend(both((layer.unbiased(), Overwrite, Plain)));
                for activation in [GeluErf, GeluTanh, Relu, Tanh, Silu] {
                    all.extend(both((layer.activated(activation), Overwrite, Plain)));
                }
                all.extend(both((layer.unbiased().activated(GeluTanh), Overwrite, Plain)));
                all.push(layer.after(GeluTanh).backward(Overwrite, Plain));
                all.push(layer.unbiased().after(GeluErf).backward(Overwrite, Plain));
            }
            for layer in [Dense::new(7, 11, 38), Dense::new(7, 8, 48)] {
                all.extend(both((layer.gated(GeluErf), Add, Plain)));
                all.extend(both((layer.unbiased().gated(Silu), Overwrite, Plain)));
            }
            all
        }
        Depth::Full => {
            let layers = [
                (Dense::new(0, 8, 8).activated(GeluErf), Overwrite, Plain),
                (Dense::new(1, 1, 1), Overwrite, Plain),
                (Dense::new(1, 64, 2).activated(Tanh), Add, Plain),
                (Dense::new(48, 32, 64), Overwrite, Plain),
                (Dense::new(35, 24, 1048).activated(GeluErf), Add, Plain),
                (Dense::new(133, 16, 40).activated(GeluTanh), Add, Plain),
                (Dense::new(67, 52, 131).activated(GeluErf), Add, Plain),
                (Dense::new(530, 9, 21).activated(GeluTanh), Overwrite, Plain),
                (Dense::new(5, 1100, 18).activated(GeluErf), Overwrite, Plain),
                (Dense::new(13, 17, 1100).activated(Relu), Overwrite, Plain),
                (Dense::new(3, 5, 70).activated(GeluErf), Add, Large),
                (Dense::new(3, 5, 70).activated(GeluTanh), Add, Large),
                (Dense::new(3, 5, 70).activated(Tanh), Add, Large),
                (Dense::new(3, 5, 70).activated(Silu), Add, Large),
                (Dense::new(1, 77, 301).unbiased(), Overwrite, Plain),
                (Dense::new(0, 8, 16).gated(Silu), Overwrite, Plain),
                (Dense::new(1, 3, 2).gated(Relu), Overwrite, Plain),
                (Dense::new(1, 40, 208).unbiased().gated(Silu), Overwrite, Plain),
                (Dense::new(133, 16, 80).gated(GeluTanh), Add, Plain),
                (Dense::new(35, 24, 1088).unbiased().gated(Silu), Add, Plain),
                (Dense::new(0, 8, 8).after(GeluTanh), Overwrite, Plain),
                (Dense::new(133, 272, 16).after(GeluTanh), Overwrite, Plain),
                (Dense::new(35, 40, 24).activated(Tanh).after(GeluErf), Overwrite, Plain),
                (Dense::new(67, 131, 9).after(Relu), Overwrite, Plain),
                (Dense::new(9, 16, 8).unbiased().after(GeluTanh), Overwrite, Large),
                (Dense::new(270, 13, 1098).unbiased().gated(GeluErf), Overwrite, Plain),
            ];
            layers.into_iter().flat_map(both).collect()
        }
        Depth::Production => {
            let layers = [
                (Dense::new(TOKENS, 768, 768), Overwrite, Plain),
                (Dense::new(ROWS, 768, 2304), Add, Plain),
                (Dense::new(ROWS, 768, 3072).activated(GeluErf), Add, Plain),
                (Dense::new(ROWS, 1024, 4096).activated(GeluTanh), Add, Plain),
                (Dense::new(ROWS, 3072, 768), Overwrite, Plain),
                (Dense::new(ROWS, 3072, 768).after(GeluTanh), Overwrite, Plain),
                (Dense::new(ROWS, 576, 3072).unbiased().gated(Silu), Overwrite, Plain),
                (Dense::new(ROWS, 768, 2304).unbiased().gated(GeluErf), Overwrite, Plain),
                // The gate of Llama 3 8B. Its whole product is among the suite's large layers.
                (Dense::new(259, 64, 28_672).unbiased().gated(Silu), Overwrite, Plain),
            ];
            layers.into_iter().flat_map(both).collect()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dense {
    pub shape: LinearShape,
    pub biased: bool,
    pub activation: Option<Activation>,
    pub gated: bool,
    /// The activation of the layer before, which this one's backward pass goes back through.
    pub after: Option<Activation>,
}

impl From<LinearShape> for Dense {
    fn from(shape: LinearShape) -> Self {
        Self { shape, biased: true, activation: None, gated: false, after: None }
    }
}

impl Dense {
    pub fn new(rows: usize, inputs: usize, outputs: usize) -> Self {
        LinearShape { rows, inputs, outputs }.into()
    }

    pub fn unbiased(self) -> Self {
        Self { biased: false, ..self }
    }

    pub fn activated(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    pub fn gated(self, activation: Activation) -> Self {
        Self { gated: true, ..self.activated(activation) }
    }

    pub fn after(self, activation: Activation) -> Self {
        Self { after: Some(activation), ..self }
    }

    pub fn output_width(self) -> usize {
        if self.gated { self.shape.outputs / 2 } else { self.shape.outputs }
    }

    pub(crate) fn describe(self) -> String {
        let Self { shape, biased, activation, gated, after } = self;
        format!("{shape} activation={activation:?} bias={biased} gated={gated} after={after:?}")
    }

    pub fn forward(self, data: Data) -> Case {
        let Self { shape, biased, activation, gated, .. } = self;
        let LinearShape { rows, inputs, outputs } = shape;
        case(format!("linear {}", self.describe()), move |trial| {
            let input = &trial.input("input", rows * inputs, 2.0)?;
            let weight = &trial.input("weight", outputs * inputs, 2.0 / (inputs as f32).sqrt())?;
            let spread = if data == Data::Large { 200.0 } else { 1.0 };
            let bias = &trial.input("bias", outputs, spread)?;
            // The product may be stored before it gets its bias, and again before the activation.
            let argument = &trial.output("argument", Expect::Rounded(2), rows * outputs)?;
            let roundings = Expect::Rounded(if gated { 6 } else { 3 });
            let output = &trial.output("output", roundings, rows * self.output_width())?;
            let bias = biased.then_some(bias);
            let activation = activation.map(|activation| (activation, argument));
            trial.backend.linear(Linear { shape, input, weight, bias, activation, gated, output })
        })
        .with(data)
    }

    pub fn backward(self, store: Store, data: Data) -> Case {
        let Self { shape, biased, activation, gated, after } = self;
        let LinearShape { rows, inputs, outputs } = shape;
        case(format!("linear_backward {} store={store:?}", self.describe()), move |trial| {
            let spread = if data == Data::Large { 200.0 } else { 3.0 };
            let of_argument = if gated { Expect::Scratch } else { Expect::Exact };
            let argument = &trial.random("argument", of_argument, rows * outputs, spread)?;
            // Without an activation nothing is rounded on the way, which shows that sums are in `f32`.
            let [afterwards, of_input, of_weight] = match activation {
                Some(_) => [Expect::Scratch, Expect::Rounded(3), Expect::Rounded(3)],
                None => [Expect::Exact, Expect::Rounded(2), Expect::Close],
            };
            let of_input = if after.is_some() { Expect::Rounded(5) } else { of_input };
            let op = LinearBackward {
                shape,
                input: &trial.input("input", rows * inputs, 1.0)?,
                weight: &trial.input("weight", outputs * inputs, 1.0)?,
                activation: activation.map(|activation| (activation, argument)),
                gated,
                output_grad: &trial.random(
                    "output_grad",
                    afterwards,
                    rows * self.output_width(),
                    1.0,
                )?,
                input_grad: &trial.stored("input_grad", of_input, rows * inputs, store)?,
                input_grad_store: store,
                weight_grad: &trial.f32_random("weight_grad", of_weight, outputs * inputs, 1.0)?,
                bias_grad: None,
                input_activation: None,
                input_bias_grad: None,
            };
            let bias_grad = &trial.f32_updated("bias_grad", outputs, 1.0)?;
            let op = LinearBackward { bias_grad: biased.then_some(bias_grad), ..op };
            let Some(activation) = after else { return trial.backend.linear_backward(op) };
            let argument = &trial.input("the input's argument", rows * inputs, spread)?;
            let sums = &trial.f32_random("input_bias_grad", of_input, inputs, 1.0)?;
            trial.backend.linear_backward(LinearBackward {
                input_activation: Some((activation, argument)),
                input_bias_grad: biased.then_some(sums),
                ..op
            })
        })
        .with(data)
    }
}
