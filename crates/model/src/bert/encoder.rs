//! One encoder layer: attention, then a feed-forward network, each followed by a LayerNorm.
//!
//! After its attention a layer treats each row alone, so the last layer goes on with only the rows
//! that the heads read, about a sixth of them.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{GatherRows, ScatterAddRows, Store};

use super::Config;
use super::inputs::{Capacity, Inputs};
use super::network::Gradients;
use crate::layers::{Dense, DenseSpec, LayerNorm, SelfAttention};
use crate::{Blueprint, Context, DropoutSite, Matrix, Parameter, Rows};

pub(super) struct EncoderLayer {
    width: usize,
    intermediate_size: usize,
    qkv: Dense,
    attention: SelfAttention,
    /// Only in the last layer: the selected rows of the attention's output and of the input.
    selected: Option<[Matrix; 2]>,
    attention_output: Projection,
    intermediate: Dense,
    output: Projection,
}

impl EncoderLayer {
    pub fn new(
        blueprint: &mut Blueprint,
        config: &Config,
        index: usize,
        capacity: Capacity,
    ) -> Self {
        let name = |module: &str| format!("bert.encoder.layer.{index}.{module}");
        let (width, intermediate_size) = (config.hidden_size, config.intermediate_size);
        let is_last = index + 1 == config.num_hidden_layers;
        let rows = if is_last { capacity.selected() } else { capacity.tokens };
        let qkv = ["query", "key", "value"].map(|part| name(&format!("attention.self.{part}")));
        let widening = DenseSpec {
            outputs: intermediate_size,
            activation: Some(config.hidden_act),
            ..config.dense(rows)
        };
        let narrowing = DenseSpec { inputs: intermediate_size, ..config.dense(rows) };
        Self {
            width,
            intermediate_size,
            qkv: Dense::fused(blueprint, &qkv, config.dense(capacity.tokens)),
            attention: SelfAttention::new(
                blueprint,
                config.num_attention_heads,
                config.head_size(),
                config.attention_probs_dropout_prob as f32,
                capacity.tokens,
            ),
            selected: is_last.then(|| [(); 2].map(|()| blueprint.matrix(rows, width))),
            attention_output: Projection::new(
                blueprint,
                config,
                &name("attention.output"),
                config.dense(rows),
            ),
            intermediate: Dense::new(blueprint, &name("intermediate.dense"), widening),
            output: Projection::new(blueprint, config, &name("output"), narrowing),
        }
    }

    pub fn first_matrix(&self) -> Parameter {
        self.qkv.weight()
    }

    pub fn output(&self, context: &Context<'_>, inputs: &Inputs<'_>) -> Buffer {
        self.output.norm.output(context, self.output_rows(inputs).count())
    }

    pub fn forward(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        input: &Buffer,
    ) -> Result<Buffer> {
        let qkv = self.qkv.forward(context, input)?;
        let mut attended =
            self.attention.forward(context, &inputs.tokens, inputs.sequences(), &qkv)?;
        let mut residual = input.clone();
        if let Some([attended_room, residual_room]) = self.selected {
            attended = self.select(context, inputs, &attended, attended_room)?;
            residual = self.select(context, inputs, &residual, residual_room)?;
        }
        let rows = self.output_rows(inputs);
        let middle = self.attention_output.forward(context, rows, &attended, &residual)?;
        let widened = self.intermediate.forward(context, &middle)?;
        self.output.forward(context, rows, &widened, &middle)
    }

    /// Takes the output's gradient from `grads.hidden`, or in the last layer `grads.selected`,
    /// and leaves the input's in `grads.hidden`.
    pub fn backward(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        input: &Buffer,
        grads: &Gradients,
    ) -> Result<()> {
        let (rows, tokens) = (self.output_rows(inputs), inputs.tokens.count());
        let (grad, attended) = match self.selected {
            Some([attended, _]) => (grads.selected, context.rows(attended, rows.count())),
            None => (grads.hidden, self.attention.output(context, tokens)),
        };
        let [grad, mut attended_grad] =
            [grad, grads.attended].map(|matrix| context.rows(matrix, rows.count()));
        self.feed_forward_backward(context, rows, &grad, grads)?;
        self.attention_output.backward(context, rows, &attended, &grad, &attended_grad, grads)?;
        if self.selected.is_some() {
            attended_grad = self.spread(context, inputs, &attended_grad, grads.branch)?;
            self.spread(context, inputs, &grad, grads.hidden)?;
        }
        let qkv = self.qkv.output(context, tokens);
        let [qkv_grad, input_grad] = [grads.wide.narrowed(3 * self.width), grads.hidden]
            .map(|matrix| context.rows(matrix, tokens));
        let (all, sequences) = (&inputs.tokens, inputs.sequences());
        self.attention.backward(context, all, sequences, &qkv, &attended_grad, &qkv_grad)?;
        self.qkv.backward(context, input, &qkv_grad, &input_grad, Store::Add)
    }

    /// Turns `grad` from the gradient of the feed-forward network's output into its input's.
    fn feed_forward_backward(
        &self,
        context: &mut Context<'_>,
        rows: &Rows,
        grad: &Buffer,
        grads: &Gradients,
    ) -> Result<()> {
        let middle = self.attention_output.norm.output(context, rows.count());
        let widened = self.intermediate.output(context, rows.count());
        let widened_grad = context.rows(grads.wide.narrowed(self.intermediate_size), rows.count());
        self.output.backward(context, rows, &widened, grad, &widened_grad, grads)?;
        self.intermediate.backward(context, &middle, &widened_grad, grad, Store::Add)
    }

    fn output_rows<'a>(&self, inputs: &'a Inputs<'_>) -> &'a Rows {
        if self.selected.is_some() { &inputs.selection.rows } else { &inputs.tokens }
    }

    /// Copies the selected rows of `all` into `room`.
    fn select(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        all: &Buffer,
        room: Matrix,
    ) -> Result<Buffer> {
        let output = context.rows(room, inputs.selection.rows.count());
        context.backend.gather_rows(GatherRows {
            width: self.width,
            table: all,
            indices: &inputs.selection.indices,
            output: &output,
            store: Store::Overwrite,
        })?;
        Ok(output)
    }

    /// The backward pass of [`Self::select`].
    fn spread(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        selected: &Buffer,
        room: Matrix,
    ) -> Result<Buffer> {
        let all = context.rows(room, inputs.tokens.count());
        context.backend.zero(&all)?;
        context.backend.scatter_add_rows(ScatterAddRows {
            width: self.width,
            input: selected,
            indices: &inputs.selection.indices,
            table: &all,
        })?;
        Ok(all)
    }
}

/// `LayerNorm(dropout(dense(input)) + residual)`, with which both halves of a layer end.
struct Projection {
    dense: Dense,
    dropout: DropoutSite,
    norm: LayerNorm,
}

impl Projection {
    fn new(blueprint: &mut Blueprint, config: &Config, name: &str, spec: DenseSpec) -> Self {
        Self {
            dense: Dense::new(blueprint, &format!("{name}.dense"), spec),
            dropout: blueprint.dropout(config.hidden_dropout_prob as f32),
            norm: config.norm(blueprint, name, spec.capacity),
        }
    }

    fn forward(
        &self,
        context: &mut Context<'_>,
        rows: &Rows,
        input: &Buffer,
        residual: &Buffer,
    ) -> Result<Buffer> {
        let projected = self.dense.forward(context, input)?;
        self.norm.forward(context, &projected, rows.dropout(self.dropout), Some(residual))
    }

    /// `grad` comes in as the output's gradient and leaves as the residual's.
    fn backward(
        &self,
        context: &mut Context<'_>,
        rows: &Rows,
        input: &Buffer,
        grad: &Buffer,
        input_grad: &Buffer,
        grads: &Gradients,
    ) -> Result<()> {
        let projected = self.dense.output(context, rows.count());
        let projected_grad = context.rows(grads.branch, rows.count());
        self.norm.backward(
            context,
            &projected,
            rows.dropout(self.dropout),
            grad,
            &projected_grad,
        )?;
        self.dense.backward(context, input, &projected_grad, input_grad, Store::Overwrite)
    }
}
