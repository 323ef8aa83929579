//! A linear layer with a bias, and perhaps an activation.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

use crate::{Blueprint, Context, Init, Matrix, Parameter};

#[derive(Clone, Copy)]
pub struct DenseSpec {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Option<Activation>,
    pub init: Init,
    pub capacity: usize,
}

pub struct Dense {
    inputs: usize,
    outputs: usize,
    weight: Parameter,
    bias: Parameter,
    /// The activation and its argument.
    activation: Option<(Activation, Matrix)>,
    output: Matrix,
}

impl Dense {
    pub fn new(blueprint: &mut Blueprint, name: &str, spec: DenseSpec) -> Self {
        Self::fused(blueprint, &[name], spec)
    }

    /// Several layers over one input, computed as one, with their outputs side by side.
    pub fn fused(blueprint: &mut Blueprint, names: &[impl AsRef<str>], spec: DenseSpec) -> Self {
        let named = |suffix| names.iter().map(|name| [name.as_ref(), suffix].concat()).collect();
        let outputs = names.len() * spec.outputs;
        Self {
            inputs: spec.inputs,
            outputs,
            weight: blueprint.parameter(named(".weight"), &[spec.outputs, spec.inputs], spec.init),
            bias: blueprint.parameter(named(".bias"), &[spec.outputs], Init::Constant(0.0)),
            activation: spec
                .activation
                .map(|kind| (kind, blueprint.matrix(spec.capacity, outputs))),
            output: blueprint.matrix(spec.capacity, outputs),
        }
    }

    pub fn weight(&self) -> Parameter {
        self.weight
    }

    pub(crate) fn room(&self) -> Matrix {
        self.output
    }

    /// What the forward pass returned.
    pub fn output(&self, context: &Context<'_>, rows: usize) -> Buffer {
        context.rows(self.output, rows)
    }

    pub fn forward(&self, context: &mut Context<'_>, input: &Buffer) -> Result<Buffer> {
        let shape = self.shape(input);
        let activation = self.activation(context, shape.rows);
        let output = self.output(context, shape.rows);
        context.backend.linear(Linear {
            shape,
            input,
            weight: &context.weights.value(self.weight),
            bias: &context.weights.value(self.bias),
            activation: activation.as_ref().map(|(kind, argument)| (*kind, argument)),
            output: &output,
        })?;
        Ok(output)
    }

    /// May overwrite `output_grad`.
    pub fn backward(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        output_grad: &Buffer,
        input_grad: &Buffer,
        input_grad_store: Store,
    ) -> Result<()> {
        let shape = self.shape(input);
        let activation = self.activation(context, shape.rows);
        context.backend.linear_backward(LinearBackward {
            shape,
            input,
            weight: &context.weights.value(self.weight),
            activation: activation.as_ref().map(|(kind, argument)| (*kind, argument)),
            output_grad,
            input_grad,
            input_grad_store,
            weight_grad: &context.weights.grad(self.weight),
            bias_grad: &context.weights.grad(self.bias),
        })
    }

    fn shape(&self, input: &Buffer) -> LinearShape {
        LinearShape { rows: input.len() / self.inputs, inputs: self.inputs, outputs: self.outputs }
    }

    fn activation(&self, context: &Context<'_>, rows: usize) -> Option<(Activation, Buffer)> {
        self.activation.map(|(kind, argument)| (kind, context.rows(argument, rows)))
    }
}
