//! The whole model, from decoded records to gradients.

use std::ops::Range;

use anyhow::Result;
use coord_compute::{Buffer, Limits};

use super::Config;
use super::batch::Batch;
use super::embeddings::Embeddings;
use super::encoder::EncoderLayer;
use super::features::RecordShape;
use super::heads::{HeadBackward, MaskedLmHead, NextSentenceHead};
use super::inputs::{Capacity, Inputs, Uploader};
use super::loss::Scales;
use crate::{ArenaLen, Backward, Blueprint, Context, Layout, Matrix, Model};

pub(super) struct Bert {
    batch: Batch,
    uploader: Uploader,
    network: Network,
    limits: Limits,
    arena_len: ArenaLen,
}

impl Bert {
    pub fn layout(config: &Config) -> Layout {
        let mut blueprint = Blueprint::default();
        Network::new(&mut blueprint, config, Capacity::new(RecordShape::default(), 0));
        blueprint.layout()
    }

    pub fn new(config: &Config, shape: RecordShape, records: usize) -> Self {
        let capacity = Capacity::new(shape, records);
        let mut blueprint = Blueprint::default();
        Self {
            batch: Batch::new(config, shape),
            uploader: Uploader::new(&mut blueprint, capacity),
            network: Network::new(&mut blueprint, config, capacity),
            arena_len: blueprint.arena_len(),
            limits: Limits {
                rows: capacity.rows(),
                width: widest(config),
                sequences: records,
                sequence_length: shape.tokens,
                heads: config.num_attention_heads,
                head_size: config.head_size(),
                classified_rows: capacity.predictions.max(records),
                classes: config.vocab_size.max(2),
            },
        }
    }
}

impl Model for Bert {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn arena_len(&self) -> ArenaLen {
        self.arena_len
    }

    fn clear(&mut self) {
        self.batch.clear();
    }

    fn push(&mut self, slot: u32, record: &[u8], counts: &mut [u64]) -> Result<u64> {
        self.batch.push(slot, record, counts)
    }

    fn compute(
        &mut self,
        context: &mut Context<'_>,
        records: Range<usize>,
        backward: Option<Backward<'_>>,
    ) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let dropout_key = backward.as_ref().map(|backward| backward.dropout_key);
        let scales = backward.as_ref().map(|backward| Scales::new(backward.counts));
        let inputs = self.uploader.upload(context, &self.batch, records, dropout_key)?;
        let selected = self.network.encode(context, &inputs)?;
        self.network.run_heads(context, &inputs, &selected, scales)?;
        match backward {
            Some(backward) => self.network.encode_backward(context, &inputs, backward),
            None => Ok(()),
        }
    }
}

fn widest(config: &Config) -> usize {
    config.intermediate_size.max(3 * config.hidden_size)
}

/// Room for the gradients of activations, which all layers share.
pub(super) struct Gradients {
    /// Of the rows that pass from layer to layer.
    pub hidden: Matrix,
    /// Of the rows that the heads read.
    pub selected: Matrix,
    /// Of a LayerNorm's input.
    pub branch: Matrix,
    /// Of the attention's output.
    pub attended: Matrix,
    /// Of the queries, keys and values, or of the feed-forward network's middle.
    pub wide: Matrix,
}

struct Network {
    width: usize,
    embeddings: Embeddings,
    layers: Vec<EncoderLayer>,
    masked_lm: MaskedLmHead,
    next_sentence: NextSentenceHead,
    grads: Gradients,
}

impl Network {
    fn new(blueprint: &mut Blueprint, config: &Config, capacity: Capacity) -> Self {
        let width = config.hidden_size;
        let embeddings = Embeddings::new(blueprint, config, capacity.tokens);
        let word_table = embeddings.word_table();
        Self {
            width,
            embeddings,
            layers: (0..config.num_hidden_layers)
                .map(|index| EncoderLayer::new(blueprint, config, index, capacity))
                .collect(),
            masked_lm: MaskedLmHead::new(blueprint, config, word_table, capacity.predictions),
            next_sentence: NextSentenceHead::new(blueprint, config, capacity.records),
            grads: Gradients {
                hidden: blueprint.matrix(capacity.tokens, width),
                selected: blueprint.matrix(capacity.selected(), width),
                branch: blueprint.matrix(capacity.rows(), width),
                attended: blueprint.matrix(capacity.rows(), width),
                wide: blueprint.matrix(capacity.rows(), widest(config)),
            },
        }
    }

    /// Returns the last layer's output at the selected rows.
    fn encode(&self, context: &mut Context<'_>, inputs: &Inputs<'_>) -> Result<Buffer> {
        let embedded = self.embeddings.forward(context, inputs)?;
        self.layers.iter().try_fold(embedded, |input, layer| layer.forward(context, inputs, &input))
    }

    /// With `scales`, it leaves the gradient of `selected` in `grads.selected`.
    fn run_heads(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        selected: &Buffer,
        scales: Option<Scales>,
    ) -> Result<()> {
        let selected_grad = context.rows(self.grads.selected, inputs.selection.rows.count());
        let part = |range: Range<usize>, scale: Option<f64>| {
            let input_grad = selected_grad.slice(range.clone());
            let grads = &self.grads;
            let backward =
                scale.map(|scale| HeadBackward { scale: scale as f32, input_grad, grads });
            (selected.slice(range), backward)
        };
        let split = inputs.masked_lm.classes.len() * self.width;
        let (masked, backward) = part(0..split, scales.map(|scales| scales.masked_lm));
        self.masked_lm.compute(context, &masked, &inputs.masked_lm, backward)?;
        let (first, backward) =
            part(split..selected.len(), scales.map(|scales| scales.next_sentence));
        self.next_sentence.compute(context, &first, &inputs.next_sentence, backward)
    }

    fn encode_backward(
        &self,
        context: &mut Context<'_>,
        inputs: &Inputs<'_>,
        backward: Backward<'_>,
    ) -> Result<()> {
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let input = match self.layers[..index].last() {
                Some(below) => below.output(context, inputs),
                None => self.embeddings.output(context, inputs),
            };
            layer.backward(context, inputs, &input, &self.grads)?;
            (backward.finished)(layer.first_matrix())?;
        }
        self.embeddings.backward(context, inputs, &self.grads)
    }
}
