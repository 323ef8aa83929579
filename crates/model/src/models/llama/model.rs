//! The forward pass of Llama, which Mistral, Qwen2 and Qwen3 share, under Hugging Face's tensor names.

use super::Llama;
use crate::api::{Attention, Graph, Index, Init, Linear, Norm, Rotary, Value};

impl Llama {
    pub fn forward(&self, graph: &mut Graph) {
        let width = self.hidden_size;
        graph.set_init(Init::Normal(self.initializer_range as f32));
        graph.set_norm(Norm::rms(self.rms_norm_eps as f32));
        graph.set_max_length(self.max_position_embeddings);
        let rotary = graph.rotary(&self.rope.frequencies(self.head_dim), self.rope.scale());
        let words =
            graph.padded_table("model.embed_tokens", self.vocab_size, width, self.pad_token_id);

        // Each norm first adds the branch before it to the residual stream.
        let mut branch = graph.embed(&[(words, Index::Token)]);
        let mut stream = None;
        for layer in 0..self.num_hidden_layers {
            let (input, sum) =
                graph.pre_norm(&name(layer, "input_layernorm"), branch, 0.0, stream.as_ref());
            let (gated, sum) = graph.recomputable(|graph| {
                let attended = self.attention(graph, layer, &input, rotary);
                let norm = name(layer, "post_attention_layernorm");
                let (input, sum) = graph.pre_norm(&norm, attended, 0.0, Some(&sum));
                (self.gate(graph, layer, &input), sum)
            });
            let down = Linear::new(name(layer, "mlp.down_proj"), width);
            branch = graph.linear(&gated, down.bias(self.has_mlp_bias()));
            stream = Some(sum);
        }
        let (output, _) = graph.pre_norm("model.norm", branch, 0.0, stream.as_ref());
        let classes = match self.tie_word_embeddings {
            true => words,
            false => graph.table("lm_head", self.vocab_size, width),
        };
        graph.predict_without_bias(&output, classes);
    }

    fn attention(&self, graph: &mut Graph, layer: usize, input: &Value, rotary: Rotary) -> Value {
        let name = |part| name(layer, &format!("self_attn.{part}"));
        let qkv = Linear::new(name("q_proj"), self.num_attention_heads * self.head_dim)
            .and(name("k_proj"), self.num_key_value_heads * self.head_dim)
            .and(name("v_proj"), self.num_key_value_heads * self.head_dim)
            .bias(self.has_qkv_bias());
        let qkv = graph.linear(input, qkv);
        let options = Attention::new(self.num_attention_heads)
            .key_value_heads(self.num_key_value_heads)
            .causal()
            .window(self.window(layer))
            .dropout(self.attention_dropout as f32);
        let qk_norm = self.has_qk_norm().then(|| ["q_norm", "k_norm"].map(name));
        let attended = graph.rotary_attention(qkv, options, rotary, qk_norm);
        graph.linear(
            &attended,
            Linear::new(name("o_proj"), self.hidden_size).bias(self.has_output_bias()),
        )
    }

    fn gate(&self, graph: &mut Graph, layer: usize, input: &Value) -> Value {
        let both = Linear::new(name(layer, "mlp.gate_proj"), self.intermediate_size)
            .and(name(layer, "mlp.up_proj"), self.intermediate_size)
            .bias(self.has_mlp_bias());
        graph.linear(input, both.gate(self.hidden_act))
    }
}

fn name(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}")
}
