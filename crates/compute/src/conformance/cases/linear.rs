//! Linear layers.

use super::{Case, Data, case, describe, stored};
use crate::conformance::trial::Expect;
use crate::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

pub fn linear(shape: LinearShape, activation: Option<Activation>, data: Data) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    case(format!("linear {} activation={activation:?}", describe(shape)), move |trial| {
        let input = &trial.real_input("input", rows * inputs, 2.0)?;
        let weight = &trial.real_input("weight", outputs * inputs, 2.0 / (inputs as f32).sqrt())?;
        let spread = if data == Data::Large { 200.0 } else { 1.0 };
        let bias = &trial.real_input("bias", outputs, spread)?;
        // The product may be stored before it gets its bias, and again before the activation.
        let argument = &trial.real_output("argument", Expect::Rounded(2), rows * outputs)?;
        let output = &trial.real_output("output", Expect::Rounded(3), rows * outputs)?;
        let activation = activation.map(|activation| (activation, argument));
        trial.backend.linear(Linear { shape, input, weight, bias, activation, output })
    })
    .with(data)
}

pub fn linear_backward(
    shape: LinearShape,
    activation: Option<Activation>,
    store: Store,
    data: Data,
) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    let variant = format!("activation={activation:?} store={store:?}");
    case(format!("linear_backward {} {variant}", describe(shape)), move |trial| {
        let spread = if data == Data::Large { 200.0 } else { 3.0 };
        let argument = &trial.real_input("argument", rows * outputs, spread)?;
        // Without an activation nothing is rounded on the way, which shows that sums are in `f32`.
        let [afterwards, of_input, of_weight] = match activation {
            Some(_) => [Expect::Scratch, Expect::Rounded(3), Expect::Rounded(3)],
            None => [Expect::Exact, Expect::Rounded(2), Expect::Close],
        };
        let op = LinearBackward {
            shape,
            input: &trial.real_input("input", rows * inputs, 1.0)?,
            weight: &trial.real_input("weight", outputs * inputs, 1.0)?,
            activation: activation.map(|activation| (activation, argument)),
            output_grad: &trial.real_random("output_grad", afterwards, rows * outputs, 1.0)?,
            input_grad: &stored(trial, "input_grad", of_input, rows * inputs, store)?,
            input_grad_store: store,
            weight_grad: &trial.random("weight_grad", of_weight, outputs * inputs, 1.0)?,
            bias_grad: &trial.updated("bias_grad", outputs, 1.0)?,
        };
        trial.backend.linear_backward(op)
    })
    .with(data)
}
