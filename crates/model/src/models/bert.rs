//! BERT with its masked-LM and next-sentence heads, under Hugging Face's tensor names.

use anyhow::{Result, ensure};
use coord_job::SpecialIds;
use serde::Serialize;
use serde_json::json;

use super::config::{Config, for_hugging_face, presets};
use super::transformer::{Names, Stack, masked_lm_head};
use crate::api::{Activation, Graph, Index, Init, Model, Norm, Settings};
use crate::graph::RowSet;
use crate::registry::{Builtin, Presets};
use crate::tasks::MaskedLm;

pub(super) const NAMES: Names = Names {
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    widen: "intermediate.dense",
    narrow: "output.dense",
    feed_forward_norm: "output.LayerNorm",
};

#[derive(Serialize)]
pub struct Bert {
    #[serde(flatten)]
    config: Config,
    type_vocab_size: usize,
}

impl Builtin for Bert {
    const NAME: &str = "bert";

    type Task = MaskedLm<true>;

    /// Google's `bert_config.json` has no `model_type`, and its own defaults and meaning of `gelu`.
    fn new(settings: &Settings<'_>) -> Result<Self> {
        let is_googles = settings.get("model_type").is_none();
        ensure!(
            !is_googles || settings.get("vocab_size").is_some(),
            "vocab_size is missing; set it to the number of lines in the vocabulary"
        );
        let mut config = Config::base(Self::NAME).read(settings, &[])?;
        if is_googles && settings.get("hidden_act").is_none_or(|name| name == "gelu") {
            config.hidden_act = Activation::GeluTanh;
        }
        let segments = if is_googles { 16 } else { 2 };
        Ok(Self {
            config,
            type_vocab_size: settings.size_up_to("type_vocab_size", segments, 1 << 16)?,
        })
    }

    fn task(settings: &Settings<'_>) -> Result<Self::Task> {
        MaskedLm::new(settings)
    }

    fn presets(_: Option<SpecialIds>) -> Presets {
        let sizes = [
            ("bert_tiny", 2, 128, 2),
            ("bert_mini", 4, 256, 4),
            ("bert_small", 4, 512, 8),
            ("bert_medium", 8, 512, 8),
            ("bert_base", 12, 768, 12),
            ("bert_large", 24, 1024, 16),
        ];
        presets(&sizes, &json!({"hidden_act": "gelu_new"}))
    }
}

impl Model for Bert {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let config = &self.config;
        let width = config.hidden_size;
        graph.set_init(Init::TruncatedNormal(config.initializer_range as f32));
        graph.set_norm(Norm::layer(config.layer_norm_eps as f32));
        let tables = [
            ("word", config.vocab_size, Index::Token),
            ("token_type", self.type_vocab_size, Index::Segment),
            ("position", config.max_position_embeddings, Index::Position),
        ]
        .map(|(name, rows, index)| {
            (graph.table(&format!("bert.embeddings.{name}_embeddings"), rows, width), index)
        });
        let embedded = graph.embed(&tables);
        let embedded = graph.norm("bert.embeddings.LayerNorm", embedded);
        let stack =
            Stack { rows: RowSet::Selected, ..Stack::new(config, "bert.encoder.layer", &NAMES) };
        let selected = stack.post_norm(graph, embedded, config.hidden_dropout_prob as f32);
        let [masked, firsts] = graph.split(selected);

        let names = ["cls.predictions", "transform.dense", "transform.LayerNorm"];
        masked_lm_head(graph, names, &masked, (width, config.hidden_act), tables[0].0);
        let pooled = graph.dense("bert.pooler.dense", &firsts, width, Some(Activation::Tanh));
        let answers = graph.table("cls.seq_relationship", 2, width);
        graph.predict("cls.seq_relationship", &pooled, answers);
        Ok(())
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        imported_name(name, "bert", "cls.predictions")
    }

    fn exported_config(&self) -> Option<serde_json::Value> {
        Some(for_hugging_face(json!(self), "BertForPreTraining"))
    }
}

/// For a model whose encoder is named `body`, and whose masked-LM head is named `head`.
pub(super) fn imported_name(name: &str, body: &str, head: &str) -> Option<String> {
    let name = name
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
        // NVIDIA's name for a dense layer with an activation.
        .replace(".dense_act.", ".dense.");
    let name = name.strip_prefix(&format!("{body}.")).unwrap_or(&name);
    Some(match (name.strip_prefix(head), name.split('.').next()) {
        _ if ["embeddings.position_ids", "embeddings.token_type_ids"].contains(&name) => {
            return None;
        }
        (Some(".decoder.weight"), _) => format!("{body}.embeddings.word_embeddings.weight"),
        (Some(".decoder.bias"), _) => format!("{head}.bias"),
        (_, module) if module == head.split('.').next() => name.into(),
        _ => format!("{body}.{name}"),
    })
}
