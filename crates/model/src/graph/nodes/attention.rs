//! Multi-head self-attention, between its input and output projections.

use anyhow::Result;
use coord_compute::ops::{self, AttentionBackward, PositionBias};
use coord_compute::{Backend, LayerShape};

use super::embed::Table;
use crate::Parameter;
use crate::arena::Matrix;
use crate::graph::{Backward, Constant, DropoutSite, Graph, Node, Operand, Pass, Planner, Value};

/// The options of [`Graph::attention`].
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    heads: usize,
    causal: bool,
    dropout: f32,
    /// The table, and its row for each distance.
    position_bias: Option<(Parameter, Constant)>,
}

impl Attention {
    /// Each token attends to its whole record, with no dropout.
    pub fn new(heads: usize) -> Self {
        Self { heads, causal: false, dropout: 0.0, position_bias: None }
    }

    /// Keeps each token from those after it.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Drops this share of the probabilities in training.
    #[must_use]
    pub fn dropout(self, rate: f32) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Adds a bias from `table`, which has a row for each bucket and a column for each head.
    /// Several layers may share it.
    pub(crate) fn position_bias(self, graph: &mut Graph, table: Table, buckets: &[u32]) -> Self {
        Self { position_bias: Some((table.parameter, graph.constant(buckets))), ..self }
    }
}

impl Graph {
    /// Self-attention within each record. A row of `qkv` holds its query, key and value, in
    /// thirds, and the output is one third as wide.
    pub fn attention(&mut self, qkv: &Value, options: Attention) -> Value {
        let Attention { heads, causal, .. } = options;
        let qkv = self.read(qkv);
        let width = qkv.width();
        self.require(heads > 0 && width.is_multiple_of(3 * heads), || {
            format!("attention cannot cut {width} columns into 3 parts for each of {heads} heads")
        });
        let head_size = (width / (3 * heads).max(1)).max(1);
        self.limits.heads = self.limits.heads.max(heads);
        self.limits.head_size = self.limits.head_size.max(head_size);
        let length = self.capacity.tokens;
        let biased = options.position_bias.is_some();
        self.layer_shapes.push(LayerShape::Attention { heads, head_size, length, causal, biased });
        let dropout = self.dropout_site(options.dropout);
        let log_sum_exp = self.arena.words(self.capacity.of(qkv.rows()), heads);
        let output = self.output("attention", qkv.rows(), heads * head_size);
        // The backward pass reads it.
        self.tensors[output.tensor].is_kept = true;
        self.push(SelfAttention { qkv, output, options, head_size, dropout, log_sum_exp });
        Value(output)
    }
}

struct SelfAttention {
    qkv: Operand,
    output: Operand,
    options: Attention,
    head_size: usize,
    dropout: DropoutSite,
    log_sum_exp: Matrix,
}

impl SelfAttention {
    /// Gives `call` the forward pass's arguments, which the backward pass takes too.
    fn with_arguments(
        &self,
        pass: &mut Pass<'_>,
        call: impl FnOnce(&mut dyn Backend, ops::Attention<'_>) -> Result<()>,
    ) -> Result<()> {
        let inputs = pass.inputs;
        let Attention { heads, causal, position_bias, .. } = self.options;
        let bias =
            position_bias.map(|(table, at)| (pass.weights.master(table), inputs.constant(at)));
        let arguments = ops::Attention {
            heads,
            head_size: self.head_size,
            sequences: inputs.sequences(),
            causal,
            position_bias: bias.as_ref().map(|(table, buckets)| PositionBias { table, buckets }),
            qkv: &pass.value(self.qkv),
            dropout: inputs.dropout(self.dropout, self.qkv.rows()),
            log_sum_exp: &pass.saved(self.log_sum_exp, self.qkv),
            output: &pass.value(self.output),
        };
        call(pass.backend, arguments)
    }
}

impl Node for SelfAttention {
    fn phases(&self) -> [&'static str; 2] {
        ["attention_forward", "attention_backward"]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        self.with_arguments(pass, |backend, arguments| backend.attention(arguments))
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.overwrite(&mut self.qkv);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        let output_grad = &pass.grad(self.output);
        let qkv_grad = &pass.grad(self.qkv);
        let bias_grad = self.options.position_bias.map(|(table, _)| pass.weights.grad(table));
        self.with_arguments(pass, |backend, forward| {
            backend.attention_backward(AttentionBackward {
                forward,
                output_grad,
                qkv_grad,
                position_bias_grad: bias_grad.as_ref(),
            })
        })
    }
}
