//! Multi-head self-attention, between its input and output projections.

use anyhow::{Result, ensure};
use coord_compute::ops::attention::Heads;
use coord_compute::ops::{self, AttentionBackward, PositionBias};
use coord_compute::{Backend, LayerShape};

use super::embed::Table;
use super::rotary::Rotary;
use crate::arena::Matrix;
use crate::graph::cache;
use crate::graph::host::{download, upload};
use crate::graph::{
    Backward, Constant, DropoutSite, Graph, Node, Operand, Pass, Planner, RowSet, Value,
};
use crate::{Declaration, Init, Parameter};

/// The options of [`Graph::attention`].
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    heads: usize,
    key_value_heads: usize,
    causal: bool,
    window: Option<usize>,
    dropout: f32,
    /// The table, and its row for each distance.
    position_bias: Option<(Parameter, Constant)>,
}

impl Attention {
    /// Each token attends to its whole document, with no dropout.
    pub fn new(heads: usize) -> Self {
        Self {
            heads,
            key_value_heads: heads,
            causal: false,
            window: None,
            dropout: 0.0,
            position_bias: None,
        }
    }

    /// Grouped-query attention: keys and values have only this many heads, and each serves
    /// neighbouring heads of the queries.
    #[must_use]
    pub fn key_value_heads(self, key_value_heads: usize) -> Self {
        Self { key_value_heads, ..self }
    }

    /// A sliding window: each token sees only those that are fewer than `size` tokens away.
    #[must_use]
    pub fn window(self, size: Option<usize>) -> Self {
        Self { window: size, ..self }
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
    /// Self-attention within each document. A row of `qkv` holds its query, then its key, then its
    /// value, and the output is as wide as the query.
    pub fn attention(&mut self, qkv: &Value, options: Attention) -> Value {
        self.attend(qkv, options, None, None)
    }

    /// [`Graph::attention`], with queries and keys that are turned by `rotary`. With `qk_norm`,
    /// each of their heads first goes through an RMSNorm, with the epsilon of [`Graph::set_norm`].
    /// It holds the name of the queries' norm, and that of the keys'.
    pub fn rotary_attention(
        &mut self,
        qkv: Value,
        options: Attention,
        rotary: Rotary,
        qk_norm: Option<[String; 2]>,
    ) -> Value {
        let qkv = Value(self.overwritable(qkv));
        self.attend(&qkv, options, Some(rotary), qk_norm)
    }

    fn attend(
        &mut self,
        qkv: &Value,
        options: Attention,
        rotary: Option<Rotary>,
        qk_norm: Option<[String; 2]>,
    ) -> Value {
        let Attention { heads, key_value_heads, causal, window, .. } = options;
        let qkv = self.read(qkv);
        let head_size = self.head_size(qkv, options, rotary);
        let length = self.capacity.tokens;
        let bias = options.position_bias.map(|_| (32, length));
        self.limits.heads = self.limits.heads.max(heads);
        self.limits.head_size = self.limits.head_size.max(head_size);
        self.limits.position_bias |= bias.is_some();
        let shape = Heads {
            key_value_heads,
            causal,
            window,
            bias,
            dropout: options.dropout > 0.0,
            qk_norm: qk_norm.is_some(),
            rotary: rotary.is_some(),
            qkv_bias: self.tensors[qkv.tensor].epilogue.is_some_and(|it| it.bias.is_some()),
            ..Heads::new(heads, head_size)
        };
        self.flops.add_attention(shape);
        self.layer_shapes.push(LayerShape::Attention { heads: shape, length });
        let qk_norm = qk_norm.map(|names| self.qk_norm(names, heads + key_value_heads, head_size));
        let dropout = self.dropout_site(options.dropout);
        let log_sum_exp = self.arena.words(self.capacity.of(qkv.rows()), heads);
        let output = self.output("attention", qkv.rows(), heads * head_size);
        // The backward pass reads it.
        self.tensors[output.tensor].is_kept = true;
        let layer = self.attention_layers;
        self.attention_layers += 1;
        self.push(SelfAttention {
            layer,
            qkv,
            output,
            options,
            head_size,
            dropout,
            log_sum_exp,
            rotary,
            qk_norm,
            qkv_bias: None,
        });
        Value(output)
    }

    /// Notes the mistake if the options do not fit `qkv`.
    fn head_size(&mut self, qkv: Operand, options: Attention, rotary: Option<Rotary>) -> usize {
        let Attention { heads, key_value_heads: shared, .. } = options;
        let width = qkv.width();
        self.require(qkv.rows() == RowSet::Tokens, || "attention follows predicted_rows".into());
        self.require(options.window != Some(0), || "attention has a window of 0".into());
        self.require(heads.is_multiple_of(shared), || {
            format!("attention cannot share {shared} heads of keys and values among {heads}")
        });
        self.require(heads > 0 && width.is_multiple_of(heads + 2 * shared), || {
            format!("attention cannot cut {width} columns into {heads} heads of queries, {shared} of keys and {shared} of values")
        });
        let size = (width / (heads + 2 * shared).max(1)).max(1);
        let turned = rotary.map_or(size, |rotary| rotary.table.width);
        self.require(turned == size, || {
            format!("attention has heads of {size}, and a rotary for heads of {turned}")
        });
        size
    }

    fn qk_norm(&mut self, names: [String; 2], heads: usize, head_size: usize) -> QkNorm {
        let rows = self.capacity.of(RowSet::Tokens);
        let names = names.map(|name| format!("{name}.weight")).into();
        QkNorm {
            epsilon: self.norm.epsilon,
            gains: self.declare(Declaration::new(names, &[head_size], Init::Constant(1.0))),
            normalised: self.arena.matrix(rows, heads * head_size),
            inverse_deviation: self.arena.words(rows, heads),
        }
    }
}

struct SelfAttention {
    /// How many such nodes come before it.
    layer: usize,
    qkv: Operand,
    output: Operand,
    options: Attention,
    head_size: usize,
    dropout: DropoutSite,
    log_sum_exp: Matrix,
    rotary: Option<Rotary>,
    qk_norm: Option<QkNorm>,
    /// That of the layer before, if this node sums its gradient.
    qkv_bias: Option<Parameter>,
}

#[derive(Clone, Copy)]
struct QkNorm {
    epsilon: f32,
    gains: Parameter,
    normalised: Matrix,
    inverse_deviation: Matrix,
}

impl SelfAttention {
    /// Gives `call` the forward pass's arguments, which the backward pass takes too.
    fn with_arguments(
        &self,
        pass: &mut Pass<'_>,
        call: impl FnOnce(&mut dyn Backend, ops::Attention<'_>) -> Result<()>,
    ) -> Result<()> {
        let inputs = pass.inputs;
        let Attention { heads, key_value_heads, causal, window, position_bias, .. } = self.options;
        let bias =
            position_bias.map(|(table, at)| (pass.weights.master(table), inputs.constant(at)));
        let saved = |matrix| pass.saved(matrix, self.qkv);
        let rotary = self.rotary.map(|rotary| saved(rotary.table));
        let norm = self.qk_norm.map(|it| {
            (
                it.epsilon,
                pass.weights.master(it.gains),
                saved(it.normalised),
                saved(it.inverse_deviation),
            )
        });
        let arguments = ops::Attention {
            heads,
            key_value_heads,
            head_size: self.head_size,
            sequences: inputs.sequences(),
            causal,
            window,
            qk_norm: norm.as_ref().map(|(epsilon, gains, normalised, inverse_deviation)| {
                ops::QkNorm { epsilon: *epsilon, gains, normalised, inverse_deviation }
            }),
            rotary: rotary.as_ref(),
            position_bias: bias.as_ref().map(|(table, buckets)| PositionBias { table, buckets }),
            qkv: &pass.value(self.qkv),
            dropout: inputs.dropout(self.dropout, self.qkv.rows()),
            log_sum_exp: &saved(self.log_sum_exp),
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
        self.with_arguments(pass, |backend, arguments| backend.attention(arguments))?;
        // The backend has normalised and turned the queries and keys, but saw only the new tokens.
        let [qkv, output] = &[self.qkv, self.output].map(|operand| pass.value(operand));
        let Some(cache) = &mut pass.cache else { return Ok(()) };
        let Attention { heads: queries, key_value_heads, causal, window, .. } = self.options;
        ensure!(causal, "the model's attention is not causal, so it cannot generate text");
        let heads = cache::Heads { queries, key_value_heads, size: self.head_size, window };
        let attended = cache.attend(self.layer, heads, &download(pass.backend, qkv)?);
        upload(pass.backend, &attended, output)
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        self.qkv_bias = planner.take_bias(self.qkv);
        planner.overwrite(&mut self.qkv);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        let output_grad = &pass.grad(self.output);
        let qkv_grad = &pass.grad(self.qkv);
        let bias_grad = self.options.position_bias.map(|(table, _)| pass.weights.grad(table));
        let gains_grad = self.qk_norm.map(|norm| pass.weights.grad(norm.gains));
        let qkv_bias_grad = self.qkv_bias.map(|bias| pass.weights.grad(bias));
        self.with_arguments(pass, |backend, forward| {
            backend.attention_backward(AttentionBackward {
                forward,
                output_grad,
                qkv_grad,
                position_bias_grad: bias_grad.as_ref(),
                qk_gains_grad: gains_grad.as_ref(),
                qkv_bias_grad: qkv_bias_grad.as_ref(),
            })
        })
    }
}
