//! LayerNorm, with the dropout and the residual that may come before it.

use anyhow::Result;
use coord_compute::ops::{AddNorm, AddNormBackward};
use coord_compute::{Buffer, Dropout};

use crate::{Blueprint, Context, Init, Matrix, Parameter};

pub struct LayerNorm {
    width: usize,
    epsilon: f32,
    gain: Parameter,
    bias: Parameter,
    inverse_deviation: Matrix,
    output: Matrix,
}

impl LayerNorm {
    pub fn new(
        blueprint: &mut Blueprint,
        name: &str,
        width: usize,
        epsilon: f32,
        capacity: usize,
    ) -> Self {
        let mut vector = |suffix, value| {
            blueprint.parameter(vec![format!("{name}.{suffix}")], &[width], Init::Constant(value))
        };
        Self {
            width,
            epsilon,
            gain: vector("weight", 1.0),
            bias: vector("bias", 0.0),
            inverse_deviation: blueprint.words(capacity, 1),
            output: blueprint.matrix(capacity, width),
        }
    }

    pub(crate) fn room(&self) -> Matrix {
        self.output
    }

    /// What the forward pass returned.
    pub fn output(&self, context: &Context<'_>, rows: usize) -> Buffer {
        context.rows(self.output, rows)
    }

    /// `LayerNorm(dropout(input) + residual)`. It overwrites `input` with what the backward pass
    /// needs, and `sum` with what it normalises.
    pub fn forward(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        dropout: Option<Dropout<'_>>,
        residual: Option<&Buffer>,
        sum: Option<&Buffer>,
    ) -> Result<Buffer> {
        let rows = input.len() / self.width;
        let output = self.output(context, rows);
        context.backend.add_norm(AddNorm {
            width: self.width,
            epsilon: self.epsilon,
            input,
            dropout,
            residual,
            sum,
            gain: &context.weights.master(self.gain),
            bias: &context.weights.master(self.bias),
            inverse_deviation: &context.rows(self.inverse_deviation, rows),
            output: &output,
        })?;
        Ok(output)
    }

    /// `input` is as the forward pass left it. `grad` comes in as the output's gradient and leaves
    /// as the residual's.
    pub fn backward(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        dropout: Option<Dropout<'_>>,
        grad: &Buffer,
        sum_grad: Option<&Buffer>,
        input_grad: &Buffer,
    ) -> Result<()> {
        context.backend.add_norm_backward(AddNormBackward {
            width: self.width,
            normalised: input,
            inverse_deviation: &context.rows(self.inverse_deviation, input.len() / self.width),
            dropout,
            gain: &context.weights.master(self.gain),
            grad,
            sum_grad,
            input_grad,
            gain_grad: &context.weights.grad(self.gain),
            bias_grad: &context.weights.grad(self.bias),
        })
    }
}
