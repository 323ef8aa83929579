//! The stack of attention and feed-forward blocks that BERT, RoBERTa and GPT-2 share.
//!
//! After its attention a block treats each row alone, so the last block goes on with only the rows
//! that the heads read: for a masked model, about a sixth of them.
//!
//! A block is recomputable up to its last dense layer. Keeping that layer's output takes one more
//! row of the hidden size for each token, and spares a third of the arithmetic.

use super::config::Config;
use crate::api::{Activation, Attention, Graph, Init, Linear, Table, Value};
use crate::graph::RowSet;

/// The names of a block's layers, after the block's own prefix.
pub struct Names {
    /// One fused layer, or three.
    pub qkv: &'static [&'static str],
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub widen: &'static str,
    pub narrow: &'static str,
    pub feed_forward_norm: &'static str,
}

pub struct Stack<'a> {
    pub config: &'a Config,
    /// It is followed by the block's number.
    pub prefix: &'a str,
    pub names: &'a Names,
    pub attention: Attention,
    pub activation_dropout: f32,
    /// Of the layers that write to the residual stream, if they differ from the rest.
    pub output_init: Option<Init>,
    /// The rows that the heads read.
    pub rows: RowSet,
}

impl<'a> Stack<'a> {
    pub fn new(config: &'a Config, prefix: &'a str, names: &'a Names) -> Self {
        let attention = Attention::new(config.num_attention_heads)
            .dropout(config.attention_probs_dropout_prob as f32);
        let rows = RowSet::Predictions;
        Self { config, prefix, names, attention, activation_dropout: 0.0, output_init: None, rows }
    }

    /// Each half of a block ends with a LayerNorm.
    pub fn post_norm(&self, graph: &mut Graph, embedded: Value, dropout: f32) -> Value {
        let mut input = graph.dropout(embedded, dropout);
        let dropout = self.config.hidden_dropout_prob as f32;
        for block in 0..self.config.num_hidden_layers {
            let (widened, middle) = graph.recomputable(|graph| {
                let attended = self.attend(graph, block, &input);
                let residual = self.thin(graph, block, input);
                let name = self.name(block, self.names.attention_norm);
                let middle = graph.add_norm(&name, attended, dropout, &residual);
                (self.widen(graph, block, &middle), middle)
            });
            let fed = self.output(graph, &self.name(block, self.names.narrow), &widened);
            let name = self.name(block, self.names.feed_forward_norm);
            input = graph.add_norm(&name, fed, dropout, &middle);
        }
        input
    }

    /// Each half of a block begins with a LayerNorm, and the one named `last_norm` ends the stack.
    pub fn pre_norm(
        &self,
        graph: &mut Graph,
        embedded: Value,
        dropout: f32,
        last_norm: &str,
    ) -> Value {
        let name = self.name(0, self.names.attention_norm);
        let (mut input, mut stream) = graph.pre_norm(&name, embedded, dropout, None);
        let dropout = self.config.hidden_dropout_prob as f32;
        let blocks = self.config.num_hidden_layers;
        for block in 0..blocks {
            let (widened, residual) = graph.recomputable(|graph| {
                let attended = self.attend(graph, block, &input);
                let residual = self.thin(graph, block, stream);
                let name = self.name(block, self.names.feed_forward_norm);
                let (middle, residual) = graph.pre_norm(&name, attended, dropout, Some(&residual));
                (self.widen(graph, block, &middle), residual)
            });
            let fed = self.output(graph, &self.name(block, self.names.narrow), &widened);
            if block + 1 == blocks {
                return graph.add_norm(last_norm, fed, dropout, &residual);
            }
            let name = self.name(block + 1, self.names.attention_norm);
            (input, stream) = graph.pre_norm(&name, fed, dropout, Some(&residual));
        }
        input
    }

    fn attend(&self, graph: &mut Graph, block: usize, input: &Value) -> Value {
        let width = 3 * self.config.hidden_size / self.names.qkv.len();
        let first = Linear::new(self.name(block, self.names.qkv[0]), width);
        let others = self.names.qkv[1..].iter().map(|name| self.name(block, name));
        let qkv = graph.linear(input, others.fold(first, |qkv, name| qkv.and(name, width)));
        let attended = graph.attention(&qkv, self.attention);
        let attended = self.thin(graph, block, attended);
        self.output(graph, &self.name(block, self.names.attention_output), &attended)
    }

    fn widen(&self, graph: &mut Graph, block: usize, input: &Value) -> Value {
        let Config { intermediate_size, hidden_act, .. } = *self.config;
        let name = self.name(block, self.names.widen);
        let mut widened = graph.dense(&name, input, intermediate_size, Some(hidden_act));
        if self.activation_dropout > 0.0 {
            widened = graph.dropout(widened, self.activation_dropout);
        }
        widened
    }

    fn output(&self, graph: &mut Graph, name: &str, input: &Value) -> Value {
        let layer = Linear::new(name, self.config.hidden_size);
        graph.linear(input, self.output_init.into_iter().fold(layer, Linear::init))
    }

    fn thin(&self, graph: &mut Graph, block: usize, all: Value) -> Value {
        if block + 1 == self.config.num_hidden_layers { graph.select(&all, self.rows) } else { all }
    }

    fn name(&self, block: usize, layer: &str) -> String {
        format!("{}.{block}.{layer}", self.prefix)
    }
}

/// A dense layer and a LayerNorm, then the logits of the words, with a bias under `name`.
pub fn masked_lm_head(
    graph: &mut Graph,
    [name, dense, norm]: [&str; 3],
    input: &Value,
    (width, activation): (usize, Activation),
    words: Table,
) {
    let transformed = graph.dense(&format!("{name}.{dense}"), input, width, Some(activation));
    let normalised = graph.norm(&format!("{name}.{norm}"), transformed);
    graph.predict(name, &normalised, words);
}
