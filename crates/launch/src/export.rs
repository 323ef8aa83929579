//! What a launch asks of its export: the format, the card's facts and the settings for generating.

use anyhow::{Context, Result};
use coord_checkpoint::{ExportFormat, ExportPrecision, GENERATION_FILE};
use coord_config::flags::{self, ExportFlags};
use coord_config::small_file;
use coord_folder::export::{Card, Export, FirstWeights, Pipeline};
use coord_import::Pretrained;
use coord_job::{ModelSpec, TokenLayout};
use coord_model::{Assembly, Catalogue};
use coord_shard_tool::Tokenizer;
use serde_json::{Map, Value, json};

use crate::model::ModelSource;

/// `transformers` objects to these unless `do_sample` is set.
const SAMPLING_KEYS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "typical_p"];
const DECODING_KEYS: [&str; 3] = ["repetition_penalty", "no_repeat_ngram_size", "max_new_tokens"];

/// A job's model, as far as its export cares.
pub struct Exported<'a> {
    pub source: &'a ModelSource,
    pub spec: &'a ModelSpec,
    pub assembly: &'a Assembly,
    pub tokenizer: Option<&'a Tokenizer>,
}

impl Exported<'_> {
    pub fn export(&self, flags: ExportFlags) -> Export {
        let precision = match flags.export_precision {
            flags::ExportPrecision::F32 => ExportPrecision::F32,
            flags::ExportPrecision::Bf16 => ExportPrecision::Bf16,
        };
        let name = |weights: &Pretrained| match weights.hub_name() {
            Some(name) => FirstWeights::Hub(name.into()),
            None => FirstWeights::Unnamed,
        };
        let card = Card {
            pipeline: self.pipeline(),
            first_weights: self.source.weights.as_ref().map(name),
            parameters: self.assembly.parameter_count(),
            has_tokenizer: self.tokenizer.is_some(),
        };
        Export { format: ExportFormat { precision, max_shard_bytes: flags.max_shard_size }, card }
    }

    fn is_causal(&self) -> bool {
        Catalogue(&self.source.registry).text_layout(self.spec) == Some(TokenLayout::Packed)
    }

    fn pipeline(&self) -> Option<Pipeline> {
        let config = &self.assembly.exported_config;
        let model_type = config["model_type"].as_str()?;
        let class = config["architectures"][0].as_str()?;
        let generates = class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel");
        let pipeline = if generates { Pipeline::TextGeneration } else { Pipeline::FillMask };
        Catalogue(&self.source.registry).is_built_in(self.spec, model_type).then_some(pipeline)
    }

    /// The name and contents of a causal model's `generation_config.json`.
    pub fn generation_file(&self) -> Option<(String, Vec<u8>)> {
        let tokenizer = self.tokenizer.filter(|_| self.is_causal())?;
        let earlier = self.earlier_generation_config().unwrap_or_else(|error| {
            tracing::warn!("the export takes no settings from {error:#}");
            Map::new()
        });
        let specials = tokenizer.causal_specials();
        let mut config = kept_settings(&earlier);
        config["eos_token_id"] = match &self.end_tokens(tokenizer, &earlier)[..] {
            [only] => json!(only),
            several => json!(several),
        };
        config["pad_token_id"] = specials.pad.unwrap_or(specials.end).into();
        if let Some(start) = tokenizer.document_start() {
            config["bos_token_id"] = start.into();
        }
        Some((GENERATION_FILE.into(), format!("{config:#}\n").into()))
    }

    fn earlier_generation_config(&self) -> Result<Map<String, Value>> {
        let Some(path) = self.source.weights.as_ref().and_then(|it| it.beside(GENERATION_FILE))
        else {
            return Ok(Map::new());
        };
        let read = || anyhow::Ok(serde_json::from_str(&small_file::read_text(&path)?)?);
        read().with_context(|| path.display().to_string())
    }

    /// The token that ended the documents, then those at which the first weights learned to stop,
    /// such as the end of a turn. Under another vocabulary those may be ordinary tokens.
    fn end_tokens(&self, tokenizer: &Tokenizer, earlier: &Map<String, Value>) -> Vec<u32> {
        let of_config = self.source.weights.as_ref().map(|_| &self.spec.config["eos_token_id"]);
        let learned = earlier.get("eos_token_id").or(of_config).into_iter();
        let learned =
            learned.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let mut ends = vec![tokenizer.causal_specials().end];
        for id in learned.filter_map(|id| u32::try_from(id.as_u64()?).ok()) {
            if tokenizer.is_special(id) && !ends.contains(&id) {
                ends.push(id);
            }
        }
        ends
    }
}

/// How the first weights' authors meant them to be decoded. Keys that hold ids or code are left out.
fn kept_settings(earlier: &Map<String, Value>) -> Value {
    let samples = earlier.get("do_sample") == Some(&Value::Bool(true));
    let keys = SAMPLING_KEYS.into_iter().filter(|_| samples).chain(DECODING_KEYS);
    let number = |key| Some((key, earlier.get(key).filter(|it| it.is_number())?.clone()));
    keys.filter_map(number).chain(samples.then(|| ("do_sample", true.into()))).collect()
}
