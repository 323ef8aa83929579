//! The sum of a token's word, segment and position, normalised.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::Store;

use super::Config;
use super::inputs::Inputs;
use super::network::Gradients;
use crate::layers::{Embedding, LayerNorm};
use crate::{Blueprint, Context, DropoutSite, Matrix, Parameter};

pub(super) struct Embeddings {
    width: usize,
    words: Embedding,
    segments: Embedding,
    positions: Embedding,
    sum: Matrix,
    norm: LayerNorm,
    dropout: DropoutSite,
}

impl Embeddings {
    pub fn new(blueprint: &mut Blueprint, config: &Config, capacity: usize) -> Self {
        let width = config.hidden_size;
        let mut table = |name, entries| {
            let name = format!("bert.embeddings.{name}_embeddings");
            Embedding::new(blueprint, &name, entries, width, config.init())
        };
        Self {
            width,
            words: table("word", config.vocab_size),
            segments: table("token_type", config.type_vocab_size),
            positions: table("position", config.max_position_embeddings),
            sum: blueprint.matrix(capacity, width),
            norm: config.norm(blueprint, "bert.embeddings", capacity),
            dropout: blueprint.dropout(config.hidden_dropout_prob as f32),
        }
    }

    pub fn word_table(&self) -> Parameter {
        self.words.table()
    }

    pub fn output(&self, context: &Context<'_>, inputs: &Inputs<'_>) -> Buffer {
        self.norm.output(context, inputs.tokens.count())
    }

    pub fn forward(&self, context: &mut Context<'_>, inputs: &Inputs<'_>) -> Result<Buffer> {
        let sum = context.rows(self.sum, inputs.tokens.count());
        self.words.forward(context, &inputs.ids, &sum, Store::Overwrite)?;
        self.segments.forward(context, &inputs.segments, &sum, Store::Add)?;
        self.positions.forward(context, &inputs.positions, &sum, Store::Add)?;
        let output = self.norm.forward(context, &sum, None, None)?;
        self.drop_out(context, inputs, &output)?;
        Ok(output)
    }

    /// The output's gradient is in `grads.hidden`.
    pub fn backward(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        grads: &Gradients,
    ) -> Result<()> {
        let [sum, grad, sum_grad] = [self.sum, grads.hidden, grads.branch]
            .map(|matrix| context.rows(matrix, inputs.tokens.count()));
        self.drop_out(context, inputs, &grad)?;
        self.norm.backward(context, &sum, None, &grad, &sum_grad)?;
        self.positions.backward(context, &inputs.positions, &sum_grad)?;
        self.segments.backward(context, &inputs.segments, &sum_grad)?;
        self.words.backward(context, &inputs.ids, &sum_grad)
    }

    fn drop_out(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        values: &Buffer,
    ) -> Result<()> {
        match inputs.tokens.dropout(self.dropout) {
            Some(dropout) => context.backend.dropout(values, self.width, dropout),
            None => Ok(()),
        }
    }
}
