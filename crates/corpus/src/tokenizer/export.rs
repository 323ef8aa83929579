//! The tokenizer's files for a trained model, with which `transformers` gives it the ids that it
//! was trained on. Each choice of files is read back to see that it does.

use anyhow::Result;
use coord_job::{SpecialIds, TOKENIZER_CODE_FILE};
use coord_records::TokenizerKind;
use serde_json::{Map, Value, json};

use super::Tokenizer;
use super::classes::{Class, PLAIN_CODE, plain_auto_map};
use super::files::{CONFIG, Files, JSON};
use super::pipeline::{Casing, Pipeline};
use super::steps::Steps;
use super::template::Template;

const LENGTH_KEY: &str = "model_max_length";
const INPUTS_KEY: &str = "model_input_names";
const TYPES: &str = "token_type_ids";

/// What a model asks of its tokenizer.
pub struct Export<'a> {
    pub model_type: &'a str,
    pub is_causal: bool,
    /// Whether it tells the second text of a pair by its token type, as BERT does.
    pub has_token_types: bool,
    /// The longest record of the training data.
    pub trained_length: usize,
    /// Of a model that started from weights, which may have been trained on longer records.
    pub earlier_positions: Option<usize>,
}

impl Tokenizer {
    /// By name: the tokenizer's own files if they will do, or else as many of them as will.
    pub fn export_files(&self, model: &Export<'_>) -> Result<Vec<(String, Vec<u8>)>> {
        let mut files = self.files.clone();
        files.model_config = Map::from_iter([("model_type".into(), model.model_type.into())]);
        if !(files.contents.contains_key(CONFIG) && self.is_served_by(&files, model)?) {
            let class = self.pipeline.class.unwrap_or(match self.kind {
                TokenizerKind::Json => Class::Generic,
                TokenizerKind::WordPiece => Class::Bert,
                TokenizerKind::IdsAndMerges if model.is_causal => Class::Gpt2,
                TokenizerKind::IdsAndMerges => Class::Roberta,
            });
            files.contents.insert(CONFIG, self.config(class, model));
            if !self.is_served_by(&files, model)? {
                files.contents.insert(JSON, self.json(model));
                files.contents.insert(CONFIG, self.config(Class::Generic, model));
                if model.model_type == "qwen2" && !self.is_served_by(&files, model)? {
                    let mut config = Value::Object(files.object(CONFIG)?);
                    config["auto_map"] = plain_auto_map();
                    files.contents.insert(CONFIG, format!("{config:#}\n").into());
                }
            }
        }
        if self.is_rebuilt_otherwise(&files)? {
            files.contents.insert(JSON, self.json(model));
        }
        if files.object(CONFIG)?.get("auto_map") == Some(&plain_auto_map()) {
            files.contents.insert(TOKENIZER_CODE_FILE, PLAIN_CODE.into());
        }
        Ok(files.contents.into_iter().map(|(name, contents)| (name.into(), contents)).collect())
    }

    fn json(&self, model: &Export<'_>) -> Vec<u8> {
        self.pipeline.to_json(self.template(model).write(self.tokens())).to_string().into()
    }

    /// Whether its class cuts text otherwise than `tokenizer.json` says. Training follows the class,
    /// as `transformers` 5 does, but version 4 and most other tools follow the file.
    fn is_rebuilt_otherwise(&self, files: &Files) -> Result<bool> {
        // Version 4 too sets BERT's steps by the configuration.
        let rebuilds = !matches!(self.pipeline.class, None | Some(Class::Generic | Class::Bert));
        if !rebuilds || self.kind != TokenizerKind::Json {
            return Ok(false);
        }
        let (mut written, _) = Steps::read(files, self.kind)?;
        written.tidy()?;
        let used = &self.pipeline.steps;
        Ok(written.normalizer != used.normalizer || written.pre_tokenizer != used.pre_tokenizer)
    }

    fn specials_of(&self, model: &Export<'_>) -> SpecialIds {
        if model.is_causal { self.specials.named } else { self.specials.masked }
    }

    /// How the model's records were laid out.
    fn template(&self, model: &Export<'_>) -> Template {
        let SpecialIds { start, end, .. } = self.specials_of(model);
        match (model.is_causal, model.has_token_types) {
            (true, _) => Template::around(self.document_start(), None),
            (false, true) => Template::around(Some(start), Some(end)),
            (false, false) => Template::robertas(start, end),
        }
    }

    /// The length that the files may claim, if they now claim `claimed`.
    fn length(model: &Export<'_>, claimed: Option<&Value>) -> Value {
        let trained = model.trained_length;
        match (model.earlier_positions, claimed) {
            (Some(_), Some(claim)) if claim.as_f64() >= Some(trained as f64) => claim.clone(),
            (Some(positions), None) => positions.into(),
            _ => trained.into(),
        }
    }

    fn is_served_by(&self, files: &Files, model: &Export<'_>) -> Result<bool> {
        let theirs = Pipeline::new(files, self.kind, Casing::default())?;
        let (specials, wanted) = (self.specials_of(model), self.template(model));
        let role = |role: &str| theirs.roles.get(role).copied();
        let names_what_it_needs = match model.is_causal {
            true => role("eos_token") == Some(specials.end),
            false => role("mask_token") == specials.mask,
        };
        let gives_types = match theirs.config.get(INPUTS_KEY).and_then(Value::as_array) {
            Some(names) => Some(names.contains(&TYPES.into())),
            // It gives them in transformers 4, and not in 5.
            None if theirs.class == Some(Class::Generic) => None,
            None => Some(theirs.class == Some(Class::Bert)),
        };
        let claimed = theirs.config.get(LENGTH_KEY);
        let is_published_without = claimed.is_none() && model.earlier_positions.is_some();
        Ok(theirs.class.is_some()
            && theirs.fingerprint() == self.fingerprint()
            && names_what_it_needs
            && theirs.template.single == wanted.single
            && (!model.has_token_types || theirs.template.pair == wanted.pair)
            && gives_types == Some(model.has_token_types)
            && (is_published_without || claimed == Some(&Self::length(model, claimed))))
    }

    fn config(&self, class: Class, model: &Export<'_>) -> Vec<u8> {
        let Pipeline { config, steps, added, roles, .. } = &self.pipeline;
        let mut config = Value::Object(config.clone());
        config["tokenizer_class"] = class.name().into();
        config[LENGTH_KEY] = Self::length(model, config.get(LENGTH_KEY));
        config[INPUTS_KEY] = match model.has_token_types {
            true => json!(["input_ids", TYPES, "attention_mask"]),
            false => json!(["input_ids", "attention_mask"]),
        };
        // With this key, the older files that list special and added tokens are not read.
        config["added_tokens_decoder"] =
            added.iter().map(|(id, token)| (id.to_string(), json!(token))).collect();
        if steps.normalizer["type"] == "BertNormalizer" {
            config["do_lower_case"] = steps.normalizer["lowercase"].clone();
            config["strip_accents"] = steps.normalizer["strip_accents"].clone();
        }
        // transformers 4 sets the pre-tokenizer by this key.
        if steps.pre_tokenizer["add_prefix_space"] == true {
            config["add_prefix_space"] = true.into();
        }
        // Without this key, transformers 4 takes it to be true.
        if class == Class::Llama && config["legacy"].is_null() {
            config["legacy"] = false.into();
        }
        let SpecialIds { start, end, pad, unknown, mask } = self.specials_of(model);
        let (start_key, end_key) = match model.is_causal {
            true => ("bos_token", "eos_token"),
            false => ("cls_token", "sep_token"),
        };
        if model.is_causal {
            config["clean_up_tokenization_spaces"] = false.into();
        }
        let ours = [(start_key, Some(start)), (end_key, Some(end))].into_iter().chain([
            ("pad_token", pad),
            ("unk_token", unknown.or(roles.get("unk_token").copied())),
            ("mask_token", mask),
        ]);
        for (key, id) in roles.iter().map(|(key, id)| (*key, Some(*id))).chain(ours) {
            config[key] = json!(id.and_then(|id| self.token(id)));
        }
        format!("{config:#}\n").into()
    }
}
