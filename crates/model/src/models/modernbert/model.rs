//! The forward pass of ModernBERT with its masked-LM head, under Hugging Face's tensor names.

use super::ModernBert;
use crate::api::{Attention, Graph, Index, Init, Linear, Norm, Rotary, Table, Value};

impl ModernBert {
    pub fn forward(&self, graph: &mut Graph) {
        let width = self.hidden_size;
        graph.set_init(Init::TruncatedNormal(self.initializer_range as f32));
        graph.set_norm(Norm::layer(self.norm_eps as f32).bias(self.norm_bias));
        graph.set_max_length(self.max_position_embeddings);
        let rotaries = self
            .ropes()
            .map(|rope| graph.rotary(&rope.frequencies(self.head_size()), rope.scale()));
        let words = graph.padded_table(
            "model.embeddings.tok_embeddings",
            self.vocab_size,
            width,
            self.pad_token_id,
        );
        let embedded = graph.embed(&[(words, Index::Token)]);
        let embedded = graph.norm("model.embeddings.norm", embedded);

        // The first layer has no norm of its own, so it reads the residual stream itself.
        let mut stream = graph.dropout(embedded, self.embedding_dropout as f32);
        let mut input = None;
        for layer in 0..self.num_hidden_layers {
            let is_last = layer + 1 == self.num_hidden_layers;
            let (gated, sum) = graph.recomputable(|graph| {
                let mut attended =
                    self.attention(graph, layer, input.as_ref().unwrap_or(&stream), rotaries);
                if is_last {
                    [attended, stream] = [&attended, &stream].map(|all| graph.predicted_rows(all));
                }
                let output = self.to_stream(name(layer, "attn.Wo"), self.attention_bias);
                let branch = graph.linear(&attended, output);
                let dropout = self.attention_dropout as f32;
                let (input, sum) =
                    graph.pre_norm(&name(layer, "mlp_norm"), branch, dropout, Some(&stream));
                (self.gate(graph, layer, &input), sum)
            });
            let branch = graph.linear(&gated, self.to_stream(name(layer, "mlp.Wo"), self.mlp_bias));
            let norm =
                if is_last { "model.final_norm".into() } else { name(layer + 1, "attn_norm") };
            let (normalised, sum) = graph.pre_norm(&norm, branch, 0.0, Some(&sum));
            input = Some(normalised);
            stream = sum;
        }
        self.head(graph, &input.unwrap_or(stream), words);
    }

    fn attention(
        &self,
        graph: &mut Graph,
        layer: usize,
        input: &Value,
        [global, local]: [Rotary; 2],
    ) -> Value {
        let qkv = Linear::new(name(layer, "attn.Wqkv"), 3 * self.hidden_size);
        let qkv = graph.linear(input, qkv.bias(self.attention_bias));
        let window = self.window(layer);
        let options = Attention::new(self.num_attention_heads)
            .window(window)
            .dropout(self.attention_dropout as f32);
        graph.rotary_attention(qkv, options, if window.is_some() { local } else { global }, None)
    }

    fn gate(&self, graph: &mut Graph, layer: usize, input: &Value) -> Value {
        let both =
            Linear::new(name(layer, "mlp.Wi"), 2 * self.intermediate_size).bias(self.mlp_bias);
        let gated = graph.linear(input, both.gate(self.hidden_activation));
        graph.dropout(gated, self.mlp_dropout as f32)
    }

    fn head(&self, graph: &mut Graph, input: &Value, words: Table) {
        let dense = self.to_stream("head.dense".into(), self.classifier_bias);
        let transformed = graph.linear(input, dense.activation(self.classifier_activation));
        let output = graph.norm("head.norm", transformed);
        graph.set_init(self.output_init());
        let classes = match self.tie_word_embeddings {
            true => words,
            false => graph.table("decoder", self.vocab_size, self.hidden_size),
        };
        match self.decoder_bias {
            true => graph.predict("decoder", &output, classes),
            false => graph.predict_without_bias(&output, classes),
        }
    }

    /// A layer whose output is as wide as the residual stream.
    fn to_stream(&self, name: String, bias: bool) -> Linear {
        Linear::new(name, self.hidden_size).bias(bias).init(self.output_init())
    }

    /// The stream sums two branches for each layer.
    fn output_init(&self) -> Init {
        let branches = 2.0 * self.num_hidden_layers as f64;
        Init::TruncatedNormal((self.initializer_range / branches.sqrt()) as f32)
    }
}

fn name(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}")
}
