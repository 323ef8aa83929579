//! Multi-head self-attention, between its input and output projections.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, PositionBias, Sequences};

use crate::{Blueprint, Context, DropoutSite, Matrix, Parameter, Rows};

/// The tokens of a micro-batch, as attention needs to know them.
#[derive(Clone, Copy)]
pub struct Attended<'a> {
    pub rows: &'a Rows,
    pub sequences: Sequences<'a>,
    /// [`PositionBias::buckets`], for a layer that has such a bias.
    pub buckets: &'a Buffer,
}

pub struct SelfAttention {
    heads: usize,
    head_size: usize,
    causal: bool,
    position_bias: Option<Parameter>,
    dropout: DropoutSite,
    log_sum_exp: Matrix,
    output: Matrix,
}

impl SelfAttention {
    pub fn new(
        blueprint: &mut Blueprint,
        heads: usize,
        head_size: usize,
        dropout_rate: f32,
        capacity: usize,
    ) -> Self {
        Self {
            heads,
            head_size,
            causal: false,
            position_bias: None,
            dropout: blueprint.dropout(dropout_rate),
            log_sum_exp: blueprint.words(capacity, heads),
            output: blueprint.matrix(capacity, heads * head_size),
        }
    }

    /// `position_bias` is `[buckets, heads]`, and several layers may share it.
    pub fn with_scores(self, causal: bool, position_bias: Option<Parameter>) -> Self {
        Self { causal, position_bias, ..self }
    }

    pub(crate) fn room(&self) -> Matrix {
        self.output
    }

    pub fn forward(
        &self,
        context: &mut Context<'_>,
        tokens: Attended<'_>,
        qkv: &Buffer,
    ) -> Result<Buffer> {
        let own = self.buffers(context, tokens);
        context.backend.attention(self.operation(tokens, qkv, &own))?;
        Ok(own.output)
    }

    pub fn backward(
        &self,
        context: &mut Context<'_>,
        tokens: Attended<'_>,
        qkv: &Buffer,
        output_grad: &Buffer,
        qkv_grad: &Buffer,
    ) -> Result<()> {
        let own = self.buffers(context, tokens);
        let bias_grad = self.position_bias.map(|bias| context.weights.grad(bias));
        context.backend.attention_backward(AttentionBackward {
            forward: self.operation(tokens, qkv, &own),
            output_grad,
            qkv_grad,
            position_bias_grad: bias_grad.as_ref(),
        })
    }

    fn buffers(&self, context: &Context<'_>, tokens: Attended<'_>) -> Buffers {
        Buffers {
            position_bias: self.position_bias.map(|bias| context.weights.master(bias)),
            log_sum_exp: context.rows(self.log_sum_exp, tokens.rows.count()),
            output: context.rows(self.output, tokens.rows.count()),
        }
    }

    fn operation<'a>(
        &self,
        tokens: Attended<'a>,
        qkv: &'a Buffer,
        own: &'a Buffers,
    ) -> Attention<'a> {
        let Attended { rows, sequences, buckets } = tokens;
        Attention {
            heads: self.heads,
            head_size: self.head_size,
            sequences,
            causal: self.causal,
            position_bias: own.position_bias.as_ref().map(|table| PositionBias { table, buckets }),
            qkv,
            dropout: rows.dropout(self.dropout),
            log_sum_exp: &own.log_sum_exp,
            output: &own.output,
        }
    }
}

struct Buffers {
    position_bias: Option<Buffer>,
    log_sum_exp: Buffer,
    output: Buffer,
}
