//! What `AutoTokenizer` makes of a tokenizer's files.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use coord_records::TokenizerKind;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;
use xxhash_rust::xxh3::Xxh3;

use super::classes::Class;
use super::files::{ADDED_TOKENS, CONFIG, Files, SPECIAL_TOKENS};
use super::steps::Steps;
use super::template::Template;
use super::vocabulary::Vocabulary;
use crate::text::strip;

/// The keys of a configuration that name special tokens, in the order in which they get ids.
pub const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What overrules the files of BERT's tokenizer.
#[derive(Clone, Copy, Default)]
pub struct Casing {
    pub lower_case: Option<bool>,
    pub strip_accents: Option<bool>,
}

pub struct Pipeline {
    /// `None` if `transformers` is not known to read the files as they are read here.
    pub class: Option<Class>,
    pub config: Map<String, Value>,
    pub steps: Steps,
    pub vocabulary: Vocabulary,
    /// The tokens that are found in a text before it is cut into words, by id.
    pub added: BTreeMap<u32, AddedToken>,
    /// The ids of those [`ROLES`] that the configuration or the class fills.
    pub roles: BTreeMap<&'static str, u32>,
    pub template: Template,
}

impl Pipeline {
    pub fn new(files: &Files, kind: TokenizerKind, casing: Casing) -> Result<Self> {
        let mut config = files.object(CONFIG)?;
        if !config.contains_key("added_tokens_decoder") {
            config.extend(files.object(SPECIAL_TOKENS)?);
        }
        let class = Class::of(files, &config)?;
        let (mut steps, tokens) = Steps::read(files, kind)?;
        let class = class.filter(|class| match class {
            Class::Generic => kind == TokenizerKind::Json,
            _ => class.suits(&steps),
        });
        let vocabulary = Vocabulary::new(tokens);
        let builder = class.unwrap_or(match kind {
            TokenizerKind::Json => Class::Generic,
            TokenizerKind::WordPiece => Class::Bert,
            TokenizerKind::IdsAndMerges if vocabulary.id("</s>").is_some() => Class::Roberta,
            TokenizerKind::IdsAndMerges => Class::Gpt2,
        });
        builder.impose(&mut steps, &config, config.get("unk_token").and_then(content_of));
        let (added, roles) = Default::default();
        let template = Template::around(None, None);
        let mut pipeline = Self { class, config, steps, vocabulary, added, roles, template };
        let listed = files.object(ADDED_TOKENS)?;
        (pipeline.steps.tidy())
            .and_then(|()| pipeline.set_casing(casing))
            .and_then(|()| pipeline.add_listed_tokens(builder, &listed))
            .and_then(|()| pipeline.add_special_tokens(builder))
            .and_then(|()| pipeline.set_template(builder, kind))
            .with_context(|| files.shown(kind.file_name()))?;
        Ok(pipeline)
    }

    fn set_casing(&mut self, Casing { lower_case, strip_accents }: Casing) -> Result<()> {
        let normalizer = &mut self.steps.normalizer;
        if normalizer["type"] == "BertNormalizer" {
            for (key, wish) in [("lowercase", lower_case), ("strip_accents", strip_accents)] {
                wish.inspect(|&wish| normalizer[key] = wish.into());
            }
        }
        match (lower_case, self.steps.lower_cases()) {
            (Some(true), false) => bail!("this tokenizer keeps case; leave out --do_lower_case"),
            (Some(false), true) => bail!("this tokenizer lower-cases; leave out --do_lower_case"),
            _ => Ok(()),
        }
    }

    /// `listed` is `added_tokens.json`.
    fn add_listed_tokens(&mut self, class: Class, listed: &Map<String, Value>) -> Result<()> {
        let of_json = std::mem::take(&mut self.steps.added_tokens);
        let of_json = of_json.into_iter().map(|token| (token["id"].as_u64(), token));
        let mut tokens = BTreeMap::new();
        if let Some(Value::Object(decoder)) = self.config.get("added_tokens_decoder") {
            tokens.extend(of_json.filter(|_| class == Class::Generic));
            tokens.extend(decoder.iter().map(|(id, token)| (id.parse().ok(), token.clone())));
        } else {
            let specials = self.special_entries();
            tokens.extend(listed.iter().map(|(token, id)| {
                let is_special = specials.iter().any(|it| content_of(it) == Some(token));
                (id.as_u64(), json!({"content": token, "special": is_special}))
            }));
            tokens.extend(of_json);
        }
        tokens.values().try_for_each(|token| self.add(token, token["special"] == true).map(drop))
    }

    /// Every special token that the configuration names, whatever its part.
    fn special_entries(&self) -> Vec<Value> {
        let named = self.config.iter().filter(|(key, _)| key.ends_with("_token"));
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed = lists.iter().filter_map(|key| self.config.get(*key)).flat_map(|list| {
            let values = list.as_object().into_iter().flat_map(Map::values);
            list.as_array().into_iter().flatten().chain(values)
        });
        let entries = named.map(|(_, entry)| entry).chain(listed);
        entries.filter(|entry| content_of(entry).is_some()).cloned().collect()
    }

    fn add_special_tokens(&mut self, class: Class) -> Result<()> {
        for role in ROLES {
            // A default that the vocabulary lacks would get an id that no model has a row for.
            let default = class.default_token(role).filter(|token| self.id(token).is_some());
            let entry = self.config.get(role).cloned().unwrap_or(default.into());
            if content_of(&entry).is_some() {
                let id = self.special(&entry)?;
                self.roles.insert(role, id);
            }
        }
        self.special_entries().iter().try_for_each(|entry| self.special(entry).map(drop))
    }

    /// The id of a special token, which is added unless it has been.
    pub fn special(&mut self, entry: &Value) -> Result<u32> {
        let known = content_of(entry).and_then(|token| self.id(token));
        known.filter(|id| self.added.contains_key(id)).map_or_else(|| self.add(entry, true), Ok)
    }

    /// As in `tokenizers`, a new token gets the next id, whatever id the file gives it.
    fn add(&mut self, entry: &Value, special: bool) -> Result<u32> {
        let content = content_of(entry).with_context(|| format!("{entry} is not a token"))?;
        let id = self.id(content).map_or_else(|| self.vocabulary.add(content), Ok)?;
        let token = AddedToken::from(content, special)
            .single_word(entry["single_word"] == true)
            .lstrip(entry["lstrip"] == true)
            .rstrip(entry["rstrip"] == true)
            .normalized(entry["normalized"].as_bool().unwrap_or(!special));
        self.added.insert(id, token);
        Ok(id)
    }

    fn set_template(&mut self, class: Class, kind: TokenizerKind) -> Result<()> {
        let role = |role: &str| self.roles.get(role).copied();
        let asked = |key: &str, name| {
            role(name).filter(|_| {
                kind != TokenizerKind::Json && self.config.get(key) == Some(&json!(true))
            })
        };
        let robertas = |start, end| Some(Template::robertas(role(start)?, role(end)?));
        let imposed = match class {
            Class::Bert => Some(Template::around(role("cls_token"), role("sep_token"))),
            Class::Roberta => robertas("cls_token", "sep_token"),
            Class::XlmRoberta => robertas("bos_token", "eos_token"),
            _ => None,
        };
        self.template = match (imposed, &self.steps.post_processor) {
            (Some(imposed), _) => imposed,
            (None, Value::Null) => Template::around(
                asked("add_bos_token", "bos_token"),
                asked("add_eos_token", "eos_token"),
            ),
            (None, own) => Template::read(own)?,
        };
        for id in [self.template.start(), self.template.end()].into_iter().flatten() {
            let size = self.vocabulary.tokens().len();
            ensure!(
                (id as usize) < size,
                "its `post_processor` adds the id {id}, of {size} tokens"
            );
        }
        Ok(())
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        let added = || self.added.iter().find(|(_, it)| it.content == token).map(|(id, _)| *id);
        self.vocabulary.id(token).or_else(added)
    }

    /// Whether special tokens that a text spells out stay text.
    pub fn splits_special_tokens(&self) -> bool {
        self.config.get("split_special_tokens") == Some(&json!(true))
    }

    /// The model with its vocabulary.
    pub fn model(&self) -> Cow<'_, Value> {
        let mut model = Cow::Borrowed(&self.steps.model);
        if model.get("vocab").is_none() {
            let tokens = self.vocabulary.own_tokens().iter().cloned();
            model.to_mut()["vocab"] = tokens.zip(0..).collect();
        }
        model
    }

    /// A `tokenizer.json` that needs no other file.
    pub fn to_json(&self, post_processor: Value) -> Value {
        let Steps { normalizer, pre_tokenizer, decoder, .. } = &self.steps;
        let added = self.added.iter().map(|(id, token)| {
            let mut entry = json!(token);
            entry["id"] = json!(id);
            entry
        });
        let mut file = json!({
            "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer, "post_processor": post_processor, "decoder": decoder,
        });
        file["model"] = self.model().into_owned();
        // Dropout of merges was not applied in training.
        file["model"].as_object_mut().and_then(|model| model.remove("dropout"));
        file
    }

    /// A hash of all that decides the ids of a text in which no special token is spelled.
    pub fn fingerprint(&self) -> u64 {
        let Steps { normalizer, pre_tokenizer, model, .. } = &self.steps;
        let mut hasher = Xxh3::new();
        let mut hash = |text: &str| [text.as_bytes(), &[0xff]].map(|it| hasher.update(it));
        let mut normalizer = normalizer.clone();
        if normalizer["type"] == "BertNormalizer" {
            normalizer["strip_accents"] = self.steps.strips_accents().into();
        }
        let is_set = |value: &Value| ![json!(null), json!(false), json!("")].contains(value);
        let options = model.as_object().into_iter().flatten();
        let options = options
            .filter(|(key, value)| !["vocab", "merges"].contains(&&key[..]) && is_set(value));
        let ordinary = self.added.values().filter(|token| !token.special);
        let (options, ordinary): (BTreeMap<_, _>, Vec<_>) = (options.collect(), ordinary.collect());
        hash(&json!([normalizer, pre_tokenizer, options, ordinary]).to_string());
        for token in self.vocabulary.tokens() {
            // A vocab.txt cannot hold white space at the end of a token.
            hash(strip(token));
        }
        for (left, right) in self.steps.merges().unwrap_or_default() {
            hash(left);
            hash(right);
        }
        hasher.digest()
    }
}

/// A token is written as its text, or as an object with options.
fn content_of(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str()).filter(|content| !content.is_empty())
}
