//! RoBERTa and XLM-RoBERTa with their masked-LM head, under Hugging Face's tensor names.

use anyhow::{Context, Result, ensure};
use coord_job::SpecialIds;
use serde::Serialize;
use serde_json::json;

use super::bert;
use super::config::{Config, for_hugging_face, presets, token_id};
use super::transformer::{Stack, masked_lm_head};
use crate::api::{Activation, Graph, Index, Init, Model, Norm, Settings};
use crate::registry::{Builtin, Presets};
use crate::tasks::MaskedLm;

/// It differs from RoBERTa in its tokenizer alone.
const XLM: &str = "xlm-roberta";

#[derive(Serialize)]
pub struct Roberta {
    #[serde(flatten)]
    config: Config,
    type_vocab_size: usize,
    /// Positions are counted from the next number.
    pad_token_id: u32,
    bos_token_id: Option<u32>,
    eos_token_id: Option<u32>,
}

impl Builtin for Roberta {
    const NAME: &str = "roberta";
    const RELATIVES: &[&str] = &[XLM];

    type Task = MaskedLm<false>;

    fn new(settings: &Settings<'_>) -> Result<Self> {
        let defaults = match settings.text("model_type")? {
            Some(XLM) => Config::base(XLM),
            _ => Config { vocab_size: 50265, ..Config::base(Self::NAME) },
        };
        let config = defaults.read(settings, &[])?;
        let pad = token_id(settings, "pad_token_id", Some(1))?
            .context("pad_token_id is null, and RoBERTa counts positions from it; give it an id")?;
        let positions = config.max_position_embeddings;
        ensure!(
            pad as usize + 1 < positions,
            "pad_token_id is {pad}, and RoBERTa counts positions from it; raise \
             max_position_embeddings above {positions}"
        );
        let shards_pad = settings.tokens()?.and_then(|format| format.specials.pad).unwrap_or(pad);
        ensure!(
            shards_pad == pad,
            "pad_token_id is {pad}, but {shards_pad} in the shards' vocabulary; change it, or use \
             the model's own vocabulary"
        );
        Ok(Self {
            config,
            type_vocab_size: settings.size_up_to("type_vocab_size", 2, 1 << 16)?,
            pad_token_id: pad,
            bos_token_id: token_id(settings, "bos_token_id", Some(0))?,
            eos_token_id: token_id(settings, "eos_token_id", Some(2))?,
        })
    }

    fn task(settings: &Settings<'_>) -> Result<Self::Task> {
        MaskedLm::new(settings)
    }

    fn presets(specials: Option<SpecialIds>) -> Presets {
        let sizes = [
            ("roberta_tiny", 2, 128, 2),
            ("roberta_mini", 4, 256, 4),
            ("roberta_small", 4, 512, 8),
            ("roberta_medium", 8, 512, 8),
            ("roberta_base", 12, 768, 12),
            ("roberta_large", 24, 1024, 16),
        ];
        // Without a vocabulary, padding is token 0, as in Google's records.
        let pad = specials.and_then(|ids| ids.pad).unwrap_or(0);
        let common = json!({
            "pad_token_id": pad,
            "max_position_embeddings": 512 + u64::from(pad) + 1,
            "type_vocab_size": 1,
            "layer_norm_eps": 1e-5,
        });
        let mut multilingual = common.clone();
        multilingual["model_type"] = XLM.into();
        multilingual["vocab_size"] = 250_002.into();
        let xlm_sizes = [("xlm_roberta_base", 12, 768, 12), ("xlm_roberta_large", 24, 1024, 16)];
        [presets(&sizes, &common), presets(&xlm_sizes, &multilingual)].concat()
    }

    fn reserved_positions(config: &serde_json::Value) -> usize {
        config["pad_token_id"].as_u64().map_or(0, |pad| pad as usize + 1)
    }
}

impl Model for Roberta {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let config = &self.config;
        let width = config.hidden_size;
        let deviation = config.initializer_range as f32;
        let pad = self.pad_token_id;
        graph.set_init(Init::Normal(deviation));
        graph.set_norm(Norm::layer(config.layer_norm_eps as f32));
        let [words, segments, positions] = [
            ("word", config.vocab_size, Some(pad)),
            ("token_type", self.type_vocab_size, None),
            ("position", config.max_position_embeddings, Some(pad)),
        ]
        .map(|(name, rows, pad)| {
            let name = format!("roberta.embeddings.{name}_embeddings");
            graph.padded_table(&name, rows, width, pad)
        });
        let embedded = graph.embed(&[
            (words, Index::Token),
            (segments, Index::Segment),
            (positions.skipping(pad as usize + 1), Index::Position),
        ]);
        let embedded = graph.norm("roberta.embeddings.LayerNorm", embedded);
        let stack = Stack::new(config, "roberta.encoder.layer", &bert::NAMES);
        let masked = stack.post_norm(graph, embedded, config.hidden_dropout_prob as f32);
        let names = ["lm_head", "dense", "layer_norm"];
        masked_lm_head(graph, names, &masked, (width, Activation::Gelu), words);
        Ok(())
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        bert::imported_name(name, "roberta", "lm_head")
    }

    fn exported_config(&self) -> Option<serde_json::Value> {
        let is_xlm = self.config.model_type == XLM;
        let class = if is_xlm { "XLMRobertaForMaskedLM" } else { "RobertaForMaskedLM" };
        Some(for_hugging_face(json!(self), class))
    }
}
