//! Multi-head self-attention, between its input and output projections.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, Sequences};

use crate::{Blueprint, Context, DropoutSite, Matrix, Rows};

pub struct SelfAttention {
    heads: usize,
    head_size: usize,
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
            dropout: blueprint.dropout(dropout_rate),
            log_sum_exp: blueprint.words(capacity, heads),
            output: blueprint.matrix(capacity, heads * head_size),
        }
    }

    /// What the forward pass returned.
    pub fn output(&self, context: &Context<'_>, rows: usize) -> Buffer {
        context.rows(self.output, rows)
    }

    pub fn forward(
        &self,
        context: &mut Context<'_>,
        rows: &Rows,
        sequences: Sequences<'_>,
        qkv: &Buffer,
    ) -> Result<Buffer> {
        let outputs = self.outputs(context, rows);
        context.backend.attention(self.operation(rows, sequences, qkv, &outputs))?;
        Ok(outputs.attended)
    }

    pub fn backward(
        &self,
        context: &mut Context<'_>,
        rows: &Rows,
        sequences: Sequences<'_>,
        qkv: &Buffer,
        output_grad: &Buffer,
        qkv_grad: &Buffer,
    ) -> Result<()> {
        let outputs = self.outputs(context, rows);
        let forward = self.operation(rows, sequences, qkv, &outputs);
        context.backend.attention_backward(AttentionBackward {
            forward,
            output_grad,
            qkv_grad,
            position_bias_grad: None,
        })
    }

    fn outputs(&self, context: &Context<'_>, rows: &Rows) -> Outputs {
        Outputs {
            log_sum_exp: context.rows(self.log_sum_exp, rows.count()),
            attended: self.output(context, rows.count()),
        }
    }

    fn operation<'a>(
        &self,
        rows: &'a Rows,
        sequences: Sequences<'a>,
        qkv: &'a Buffer,
        outputs: &'a Outputs,
    ) -> Attention<'a> {
        Attention {
            heads: self.heads,
            head_size: self.head_size,
            sequences,
            causal: false,
            position_bias: None,
            qkv,
            dropout: rows.dropout(self.dropout),
            log_sum_exp: &outputs.log_sum_exp,
            output: &outputs.attended,
        }
    }
}

struct Outputs {
    log_sum_exp: Buffer,
    attended: Buffer,
}
