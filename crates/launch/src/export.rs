//! What a launch asks of its export: the format, the card's facts and the settings for generating.

use anyhow::{Context, Result};
use coord_checkpoint::{ExportFormat, ExportPrecision, GENERATION_FILE};
use coord_config::flags::{self, ExportFlags};
use coord_config::small_file;
use coord_folder::FirstWeights;
use coord_folder::export::{Card, Export, Pipeline};
use coord_job::{ModelSpec, TokenLayout};
use coord_model::{Assembly, Catalogue};
use coord_shard_tool::Tokenizer;
use serde_json::{Map, Value, json};

use crate::earlier::Earlier;
use crate::model::{ModelSource, token_ids};

/// `transformers` objects to these unless `do_sample` is set.
const SAMPLING_KEYS: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "typical_p"];
const DECODING_KEYS: [&str; 3] = ["repetition_penalty", "no_repeat_ngram_size", "max_new_tokens"];

/// A job's model, as far as its export cares.
pub struct Exported<'a> {
    pub source: &'a ModelSource,
    pub spec: &'a ModelSpec,
    pub assembly: &'a Assembly,
    pub tokenizer: Option<&'a Tokenizer>,
    /// Of a job that has a checkpoint, which goes on whatever weights this launch names.
    pub resumed: Option<&'a Earlier>,
}

impl Exported<'_> {
    pub fn export(&self, flags: ExportFlags) -> Export {
        let precision = match flags.export_precision {
            None | Some(flags::ExportPrecision::F32) => ExportPrecision::F32,
            Some(flags::ExportPrecision::Bf16) => ExportPrecision::Bf16,
        };
        let card = Card {
            pipeline: self.pipeline(),
            first_weights: self.first_weights(),
            parameters: self.assembly.parameter_count(),
            has_tokenizer: self.tokenizer.is_some(),
        };
        let max_shard_bytes = flags.max_shard_size.unwrap_or(ExportFlags::DEFAULT_SHARD_BYTES);
        Export { format: ExportFormat { precision, max_shard_bytes }, card }
    }

    fn first_weights(&self) -> FirstWeights {
        let named = match self.source.weights.as_ref().map(|weights| weights.hub_name()) {
            None => FirstWeights::Seed,
            Some(Some(name)) => FirstWeights::Hub(name.into()),
            Some(None) => FirstWeights::Unnamed,
        };
        self.resumed.and_then(|job| job.first_weights.clone()).unwrap_or(named)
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
        let checkpoint = self.resumed.and_then(|job| job.checkpoint.as_ref());
        let own = checkpoint.map(|it| it.join(GENERATION_FILE)).filter(|it| it.is_file());
        let Some(path) = own.or_else(|| self.source.weights.as_ref()?.beside(GENERATION_FILE))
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
        let learned = earlier.get("eos_token_id").or(of_config);
        let mut ends = vec![tokenizer.causal_specials().end];
        for id in learned.into_iter().flat_map(token_ids) {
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
