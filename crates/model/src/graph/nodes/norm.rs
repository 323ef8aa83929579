//! LayerNorm and RMSNorm, with the dropout and the residual that may come before them.

use anyhow::Result;
use coord_compute::LayerShape;
use coord_compute::ops::{AddNorm, AddNormBackward, NormKind};

use crate::arena::Matrix;
use crate::graph::{Backward, DropoutSite, Graph, Node, Operand, Pass, Planner, Value};
use crate::{Init, Parameter};

/// What [`Graph::set_norm`] chooses between.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm {
    kind: NormKind,
    pub(super) epsilon: f32,
    bias: bool,
}

impl Norm {
    /// LayerNorm, with a bias.
    pub fn layer(epsilon: f32) -> Self {
        Self { kind: NormKind::Layer, epsilon, bias: true }
    }

    /// RMSNorm, without one.
    pub fn rms(epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, epsilon, bias: false }
    }

    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }
}

impl Graph {
    /// The norm of the layers from here on. At first it is LayerNorm, with an epsilon of 1e-5.
    pub fn set_norm(&mut self, norm: Norm) {
        let epsilon = norm.epsilon;
        self.require(epsilon > 0.0, || format!("its norm has an epsilon of {epsilon}"));
        self.norm = norm;
    }

    /// Normalises each row, as [`Graph::set_norm`] says.
    pub fn norm(&mut self, name: &str, input: Value) -> Value {
        self.normalise(name, input, None, None, None)
    }

    /// `norm(dropout(branch) + residual)`, with which a post-norm block ends.
    pub fn add_norm(&mut self, name: &str, branch: Value, dropout: f32, residual: &Value) -> Value {
        let dropout = self.dropout_site(dropout);
        self.normalise(name, branch, Some(dropout), Some(residual), None)
    }

    /// How a pre-norm block begins: adds `dropout(branch)` to the residual `stream`, or starts
    /// one, and returns the norm of the new stream, and the new stream.
    pub fn pre_norm(
        &mut self,
        name: &str,
        branch: Value,
        dropout: f32,
        stream: Option<&Value>,
    ) -> (Value, Value) {
        let dropout = self.dropout_site(dropout);
        let sum = self.output(name, branch.0.rows(), branch.0.width());
        (self.normalise(name, branch, Some(dropout), stream, Some(sum)), Value(sum))
    }

    fn normalise(
        &mut self,
        name: &str,
        input: Value,
        dropout: Option<DropoutSite>,
        residual: Option<&Value>,
        sum: Option<Operand>,
    ) -> Value {
        let input = self.overwritable(input);
        let width = input.width();
        let residual = residual.map(|residual| self.read(residual));
        let other = residual.map_or(width, |residual| residual.width());
        let same_rows = residual.is_none_or(|residual| residual.rows() == input.rows());
        self.require(same_rows, || format!("{name} adds the rows of all tokens to those of some"));
        self.require(other == width, || format!("{name} adds rows of {width} and of {other}"));
        let Norm { kind, bias: biased, .. } = self.norm;
        self.layer_shapes.push(LayerShape::Norm { kind, biased, width });
        let output = self.output(name, input.rows(), width);
        let node = Normalise {
            input,
            residual,
            sum,
            output,
            dropout,
            norm: self.norm,
            gain: self.parameter(format!("{name}.weight"), &[width], Init::Constant(1.0)),
            bias: biased
                .then(|| self.parameter(format!("{name}.bias"), &[width], Init::Constant(0.0))),
            input_bias: None,
            inverse_deviation: self.arena.words(self.capacity.of(input.rows()), 1),
        };
        self.push(node);
        Value(output)
    }
}

struct Normalise {
    /// The forward pass overwrites it with what the backward pass needs.
    input: Operand,
    residual: Option<Operand>,
    /// What is normalised, as a second output.
    sum: Option<Operand>,
    output: Operand,
    dropout: Option<DropoutSite>,
    norm: Norm,
    gain: Parameter,
    bias: Option<Parameter>,
    /// That of the layer before, if this node sums its gradient.
    input_bias: Option<Parameter>,
    inverse_deviation: Matrix,
}

impl Node for Normalise {
    fn phases(&self) -> [&'static str; 2] {
        ["norm_forward", "norm_backward"]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        pass.backend.add_norm(AddNorm {
            kind: self.norm.kind,
            width: self.input.width(),
            epsilon: self.norm.epsilon,
            input: &pass.value(self.input),
            dropout: self.dropout.and_then(|site| pass.inputs.dropout(site, self.input.rows())),
            residual: self.residual.map(|residual| pass.value(residual)).as_ref(),
            sum: self.sum.map(|sum| pass.value(sum)).as_ref(),
            gain: &pass.weights.master(self.gain),
            bias: self.bias.map(|bias| pass.weights.master(bias)).as_ref(),
            inverse_deviation: &pass.saved(self.inverse_deviation, self.input),
            output: &pass.value(self.output),
        })
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        match self.residual {
            Some(residual) => planner.pass_on(&mut self.output, residual)?,
            None => planner.consume(&mut self.output)?,
        }
        if let Some(sum) = &mut self.sum {
            // It has no gradient if nothing reads it.
            planner.consume(sum).ok();
        }
        self.input_bias = planner.take_bias(self.input);
        planner.overwrite(&mut self.input);
        Ok(())
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        pass.backend.add_norm_backward(AddNormBackward {
            kind: self.norm.kind,
            width: self.input.width(),
            normalised: &pass.value(self.input),
            inverse_deviation: &pass.saved(self.inverse_deviation, self.input),
            dropout: self.dropout.and_then(|site| pass.inputs.dropout(site, self.input.rows())),
            gain: &pass.weights.master(self.gain),
            grad: &pass.grad(self.output),
            sum_grad: self.sum.filter(|sum| sum.grad.is_some()).map(|sum| pass.grad(sum)).as_ref(),
            input_grad: &pass.grad(self.input),
            gain_grad: &pass.weights.grad(self.gain),
            bias_grad: self.bias.map(|bias| pass.weights.grad(bias)).as_ref(),
            input_bias_grad: self.input_bias.map(|bias| pass.weights.grad(bias)).as_ref(),
        })
    }
}
