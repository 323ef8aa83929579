//! GPT-2 with its language-model head, under Hugging Face's tensor names.

use anyhow::Result;
use coord_job::SpecialIds;
use serde::Serialize;
use serde_json::json;

use super::config::{Aliases, Config, for_hugging_face, presets, token_id};
use super::transformer::{Names, Stack};
use crate::api::{Activation, Graph, Index, Init, Model, Norm, Settings};
use crate::registry::{Builtin, Presets};
use crate::tasks::CausalLm;

const NAMES: Names = Names {
    qkv: &["attn.c_attn"],
    attention_output: "attn.c_proj",
    attention_norm: "ln_1",
    widen: "mlp.c_fc",
    narrow: "mlp.c_proj",
    feed_forward_norm: "ln_2",
};

const ALIASES: &Aliases = &[
    ("hidden_size", "n_embd"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("intermediate_size", "n_inner"),
    ("hidden_act", "activation_function"),
    ("hidden_dropout_prob", "resid_pdrop"),
    ("attention_probs_dropout_prob", "attn_pdrop"),
    ("max_position_embeddings", "n_positions"),
    ("layer_norm_eps", "layer_norm_epsilon"),
];

const END_OF_TEXT: u32 = 50256;

#[derive(Serialize)]
pub struct Gpt2 {
    #[serde(flatten)]
    config: Config,
    embd_pdrop: f64,
    bos_token_id: Option<u32>,
    eos_token_id: Option<u32>,
}

impl Builtin for Gpt2 {
    const NAME: &str = "gpt2";

    type Task = CausalLm;

    fn new(settings: &Settings<'_>) -> Result<Self> {
        settings.only("scale_attn_weights", true.into())?;
        settings.only("scale_attn_by_inverse_layer_idx", false.into())?;
        let defaults = Config {
            vocab_size: 50257,
            hidden_act: Activation::GeluTanh,
            max_position_embeddings: 1024,
            layer_norm_eps: 1e-5,
            ..Config::base(Self::NAME)
        };
        let intermediate_size = 4 * defaults.read(settings, ALIASES)?.hidden_size;
        Ok(Self {
            config: Config { intermediate_size, ..defaults }.read(settings, ALIASES)?,
            embd_pdrop: settings.rate("embd_pdrop", 0.1)?,
            bos_token_id: token_id(settings, "bos_token_id", Some(END_OF_TEXT))?,
            eos_token_id: token_id(settings, "eos_token_id", Some(END_OF_TEXT))?,
        })
    }

    fn task(settings: &Settings<'_>) -> Result<Self::Task> {
        CausalLm::new(settings)
    }

    fn presets(_: Option<SpecialIds>) -> Presets {
        let sizes = [
            ("gpt2_tiny", 2, 128, 2),
            ("gpt2_mini", 4, 256, 4),
            ("gpt2", 12, 768, 12),
            ("gpt2_small", 12, 768, 12),
            ("gpt2_medium", 24, 1024, 16),
            ("gpt2_large", 36, 1280, 20),
            ("gpt2_xl", 48, 1600, 25),
        ];
        presets(&sizes, &json!({}))
    }
}

impl Model for Gpt2 {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let config = &self.config;
        let width = config.hidden_size;
        let deviation = config.initializer_range as f32;
        graph.set_init(Init::Normal(deviation));
        graph.set_norm(Norm::layer(config.layer_norm_eps as f32));
        graph.stores_transposed = true;
        let words = graph.table("transformer.wte", config.vocab_size, width);
        let positions = graph.table("transformer.wpe", config.max_position_embeddings, width);
        let embedded = graph.embed(&[(words, Index::Token), (positions, Index::Position)]);
        let mut stack = Stack::new(config, "transformer.h", &NAMES);
        stack.attention = stack.attention.causal();
        // The stream sums two branches for each block.
        let branches = 2.0 * config.num_hidden_layers as f32;
        stack.output_init = Some(Init::Normal(deviation / branches.sqrt()));
        let output = stack.pre_norm(graph, embedded, self.embd_pdrop as f32, "transformer.ln_f");
        graph.predict_without_bias(&output, words);
        Ok(())
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        match name.strip_prefix("transformer.").unwrap_or(name) {
            mask if mask.ends_with(".attn.bias") || mask.ends_with(".attn.masked_bias") => None,
            "lm_head.weight" => Some("transformer.wte.weight".into()),
            body => Some(format!("transformer.{body}")),
        }
    }

    fn exported_config(&self) -> Option<serde_json::Value> {
        let mut config = json!(self);
        for &(ours, theirs) in ALIASES {
            config[theirs] = config.as_object_mut()?.remove(ours)?;
        }
        Some(for_hugging_face(config, "GPT2LMHeadModel"))
    }
}
