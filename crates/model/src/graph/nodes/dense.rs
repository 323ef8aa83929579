//! A linear layer with a bias, and perhaps an activation.

use anyhow::Result;
use coord_compute::ops::{self, Linear, LinearBackward, LinearShape};
use coord_compute::{Buffer, LayerShape};

use crate::arena::Matrix;
use crate::graph::{Backward, Graph, Node, Operand, Pass, Planner, Value};
use crate::{Declaration, Init, Parameter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    Gelu,
    /// GELU's approximation by tanh, as in Google's BERT and GPT-2.
    GeluTanh,
    Relu,
    Tanh,
}

impl Graph {
    /// `activation(input · weightᵀ + bias)`.
    pub fn dense(
        &mut self,
        name: &str,
        input: &Value,
        outputs: usize,
        activation: Option<Activation>,
    ) -> Value {
        self.fused_dense(&[name.to_owned()], input, outputs, activation)
    }

    /// Several dense layers over one input, computed as one, with their outputs side by side.
    pub(crate) fn fused_dense(
        &mut self,
        names: &[String],
        input: &Value,
        outputs: usize,
        activation: Option<Activation>,
    ) -> Value {
        let input = self.read(input);
        self.require(outputs > 0, || format!("{} has no outputs", names[0]));
        let outputs = outputs.max(1);
        let named = |suffix| names.iter().map(|name| format!("{name}.{suffix}")).collect();
        let mut weight = Declaration::new(named("weight"), &[outputs, input.width()], self.init);
        weight.transposed = self.stores_transposed;
        let weight = self.declare(weight);
        let bias = self.declare(Declaration::new(named("bias"), &[outputs], Init::Constant(0.0)));

        let activation = activation.map(|activation| match activation {
            Activation::Gelu => ops::Activation::GeluErf,
            Activation::GeluTanh => ops::Activation::GeluTanh,
            Activation::Relu => ops::Activation::Relu,
            Activation::Tanh => ops::Activation::Tanh,
        });
        let rows = self.capacity.of(input.rows());
        let shape = LinearShape { rows, inputs: input.width(), outputs: names.len() * outputs };
        self.layer_shapes.push(LayerShape::Linear(shape, activation));
        let activation = activation.map(|kind| (kind, self.arena.matrix(rows, shape.outputs)));
        let output = self.output(&names[0], input.rows(), shape.outputs);
        self.push(Dense { input, output, weight, bias, activation });
        Value(output)
    }
}

struct Dense {
    input: Operand,
    output: Operand,
    weight: Parameter,
    bias: Parameter,
    /// The activation and its argument.
    activation: Option<(ops::Activation, Matrix)>,
}

impl Dense {
    fn shape(&self, pass: &Pass<'_>) -> LinearShape {
        let rows = pass.row_count(self.input);
        LinearShape { rows, inputs: self.input.width(), outputs: self.output.width() }
    }

    fn activation(&self, pass: &Pass<'_>) -> Option<(ops::Activation, Buffer)> {
        self.activation.map(|(kind, argument)| (kind, pass.saved(argument, self.input)))
    }
}

impl Node for Dense {
    fn phases(&self) -> [&'static str; 2] {
        ["dense_forward", "dense_backward"]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        pass.backend.linear(Linear {
            shape: self.shape(pass),
            input: &pass.value(self.input),
            weight: &pass.weights.value(self.weight),
            bias: &pass.weights.value(self.bias),
            activation: self.activation(pass).as_ref().map(|(kind, argument)| (*kind, argument)),
            output: &pass.value(self.output),
        })
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.accumulate(&mut self.input);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, backward: &mut Backward<'_>) -> Result<()> {
        pass.backend.linear_backward(LinearBackward {
            shape: self.shape(pass),
            input: &pass.value(self.input),
            weight: &pass.weights.value(self.weight),
            activation: self.activation(pass).as_ref().map(|(kind, argument)| (*kind, argument)),
            output_grad: &pass.grad(self.output),
            input_grad: &pass.grad(self.input),
            input_grad_store: self.input.store,
            weight_grad: &pass.weights.grad(self.weight),
            bias_grad: &pass.weights.grad(self.bias),
        })?;
        // Whatever was declared after this layer is used only after it.
        (backward.finished)(self.weight)
    }
}
