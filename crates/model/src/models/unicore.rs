//! The BERT of Uni-Core's example, under its own tensor names: no segments and no next-sentence
//! head, and a learned bias for relative positions that all blocks share.

use anyhow::Result;
use coord_job::SpecialIds;
use serde::Serialize;
use serde_json::json;

use super::config::{Config, presets};
use super::transformer::{Names, Stack, masked_lm_head};
use crate::api::{Graph, Index, Init, Model, Norm, Settings};
use crate::registry::{Builtin, Presets};
use crate::tasks::{MaskedLm, UniCoreRates};

const NAMES: Names = Names {
    qkv: &["self_attn.in_proj"],
    attention_output: "self_attn.out_proj",
    attention_norm: "self_attn_layer_norm",
    widen: "fc1",
    narrow: "fc2",
    feed_forward_norm: "final_layer_norm",
};

const BUCKETS: usize = 32;
/// Distances below this have a bucket each.
const EXACT: u32 = 8;
/// The bucket, counted from that of distance 0, which takes all distances from about 86 on.
const FARTHEST: u32 = 15;

#[derive(Serialize)]
pub struct UniCoreBert {
    #[serde(flatten)]
    config: Config,
    emb_dropout: f64,
    activation_dropout: f64,
    post_ln: bool,
    #[serde(flatten)]
    rates: UniCoreRates,
    #[serde(skip)]
    pad: Option<u32>,
}

impl Builtin for UniCoreBert {
    const NAME: &str = "unicore_bert";

    type Task = MaskedLm<false>;

    fn new(settings: &Settings<'_>) -> Result<Self> {
        Ok(Self {
            config: Config { layer_norm_eps: 1e-5, ..Config::base(Self::NAME) }
                .read(settings, &[])?,
            emb_dropout: settings.rate("emb_dropout", 0.1)?,
            activation_dropout: settings.rate("activation_dropout", 0.0)?,
            post_ln: settings.flag("post_ln", true)?,
            rates: UniCoreRates::read(settings)?,
            pad: settings.tokens()?.and_then(|format| format.specials.pad),
        })
    }

    fn task(settings: &Settings<'_>) -> Result<Self::Task> {
        MaskedLm::uni_core(settings)
    }

    fn presets(_: Option<SpecialIds>) -> Presets {
        let sizes = [
            ("unicore_bert_tiny", 2, 128, 2),
            ("unicore_bert", 12, 768, 12),
            ("unicore_bert_base", 12, 768, 12),
            ("unicore_bert_large", 24, 1024, 16),
            ("unicore_xlm", 16, 1280, 16),
        ];
        presets(&sizes, &json!({}))
    }
}

impl Model for UniCoreBert {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let config = &self.config;
        let width = config.hidden_size;
        let deviation = config.initializer_range as f32;
        let length = config.max_position_embeddings;
        graph.set_init(Init::Normal(deviation));
        graph.set_norm(Norm::layer(config.layer_norm_eps as f32));
        let words = graph.padded_table("embed_tokens", config.vocab_size, width, self.pad);
        let positions = graph.table("embed_positions", length, width);
        let embedded = graph.embed(&[(words, Index::Token), (positions, Index::Position)]);
        let embedded = graph.norm("sentence_encoder.emb_layer_norm", embedded);

        let mut stack = Stack::new(config, "sentence_encoder.layers", &NAMES);
        let name = "sentence_encoder.relative_attention_bias";
        let bias = graph.table(name, BUCKETS, config.num_attention_heads);
        stack.attention = stack.attention.position_bias(graph, bias, &buckets(length));
        stack.activation_dropout = self.activation_dropout as f32;
        let dropout = self.emb_dropout as f32;
        let masked = match self.post_ln {
            true => stack.post_norm(graph, embedded, dropout),
            false => stack.pre_norm(graph, embedded, dropout, "sentence_encoder.final_layer_norm"),
        };
        let names = ["lm_head", "dense", "layer_norm"];
        masked_lm_head(graph, names, &masked, (width, config.hidden_act), words);
        Ok(())
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        Some(if name == "lm_head.weight" { "embed_tokens.weight" } else { name }.into())
    }
}

/// The bias's row for each distance from a query to a key, as far as the rows differ. Row 0 belongs
/// to the farthest key behind that `length` positions allow.
fn buckets(length: usize) -> Vec<u32> {
    let steps = |distance: u32| {
        if distance < EXACT {
            return distance;
        }
        let share = libm::log(f64::from(distance) / f64::from(EXACT)) / libm::log(127.0 / 8.0);
        FARTHEST.min(EXACT + (share * f64::from(FARTHEST - EXACT)).ceil() as u32)
    };
    let longest = length as u32 - 1;
    let reach = (0..longest).find(|&distance| steps(distance) == FARTHEST).unwrap_or(longest);
    let behind = (1..=reach).rev().map(|distance| steps(reach) - steps(distance));
    behind.chain((0..=reach).map(|distance| steps(reach) + steps(distance))).collect()
}
