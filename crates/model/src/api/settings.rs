//! A job's `config.json`, as its task, model and loss read it.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use coord_job::TokenFormat;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Holds the [`TokenFormat`] of a job that reads token shards.
pub(crate) const TOKENS_KEY: &str = "tokens";
/// Names the loss, unless it is cross-entropy.
pub(crate) const LOSS_KEY: &str = "loss";
/// Whether the documents that are packed into a record are kept from attending to one another.
pub const DOCUMENTS_KEY: &str = "document_masking";

const MOST_SIZE: u64 = 1 << 22;
const MOST_LENGTH: u64 = 1 << 24;

/// The keys of the model's configuration. Those that nothing asks for are ignored.
#[derive(Clone, Copy)]
pub struct Settings<'a>(&'a Map<String, Value>);

impl<'a> Settings<'a> {
    pub(crate) fn new(config: &'a Value) -> Result<Self> {
        config.as_object().map(Self).context("the configuration must be a JSON object")
    }

    pub(crate) fn of(keys: &'a Map<String, Value>) -> Self {
        Self(keys)
    }

    /// A whole number from 1 to 4,194,304.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        self.size_up_to(key, default, MOST_SIZE)
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64> {
        let Some(value) = self.get(key) else { return Ok(default) };
        value.as_f64().with_context(|| format!("{key} is {value}; make it a number"))
    }

    /// `vocab_size`, which follows the vocabulary unless a configuration file sets it.
    pub fn vocab_size(&self) -> Result<usize> {
        self.size("vocab_size", 30522)
    }

    /// `max_position_embeddings`: no record is longer.
    pub fn positions(&self) -> Result<usize> {
        self.length("max_position_embeddings", 512)
    }

    /// The id of `[MASK]` or `<mask>` in the token shards.
    pub fn mask_id(&self) -> Result<u32> {
        let tokens = self.tokens()?.context(
            "the task needs token shards, and these hold stored masks; give raw text as --input_file",
        )?;
        tokens.specials.mask.context(
            "the task masks tokens, and the shards' vocabulary has no [MASK] or <mask>; make them \
             again with one that has",
        )
    }

    pub(crate) fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key)
    }

    /// Unless it is missing or null.
    pub(crate) fn given(&self, key: &str) -> Option<&'a Value> {
        self.get(key).filter(|value| !value.is_null())
    }

    /// A number of tokens.
    pub(crate) fn length(&self, key: &str, default: usize) -> Result<usize> {
        self.size_up_to(key, default, MOST_LENGTH)
    }

    pub(crate) fn tokens(&self) -> Result<Option<TokenFormat>> {
        let format = self.get(TOKENS_KEY).map(TokenFormat::deserialize).transpose();
        format.with_context(|| format!("the key {TOKENS_KEY} is coord's own; remove it"))
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&'a str>> {
        let text = |value: &'a Value| {
            value.as_str().with_context(|| format!("{key} is {value}; make it a name"))
        };
        self.get(key).map(text).transpose()
    }

    pub(crate) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        let Some(value) = self.get(key) else { return Ok(default) };
        value.as_bool().with_context(|| format!("{key} is {value}; make it true or false"))
    }

    pub(crate) fn size_up_to(&self, key: &str, default: usize, limit: u64) -> Result<usize> {
        let Some(value) = self.get(key) else { return Ok(default) };
        match value.as_u64() {
            Some(size) if (1..=limit).contains(&size) => Ok(size as usize),
            _ => bail!("{key} is {value}; make it a whole number from 1 to {limit}"),
        }
    }

    pub(crate) fn number_in(&self, key: &str, default: f64, range: Range<f64>) -> Result<f64> {
        let Some(value) = self.get(key) else { return Ok(default) };
        let Range { start, end } = range;
        // The layers compute in f32, where a rate just below 1 would round to 1.
        match value.as_f64() {
            Some(number) if number >= start && (number as f32) < end as f32 => Ok(number),
            _ => bail!("{key} is {value}; make it a number of at least {start:?}, below {end:?}"),
        }
    }

    pub(crate) fn rate(&self, key: &str, default: f64) -> Result<f64> {
        self.number_in(key, default, 0.0..1.0)
    }

    /// Refuses any other value of a key that, if ignored, would make another model.
    pub(crate) fn only(&self, key: &str, supported: Value) -> Result<()> {
        let value = self.get(key).unwrap_or(&supported);
        ensure!(
            *value == supported,
            "{key} is {value}, which coord cannot train; it supports only {supported}"
        );
        Ok(())
    }

    /// [`Settings::only`], for a number that may be written with or without a point, or as null.
    pub(crate) fn only_number(&self, key: &str, supported: f64) -> Result<()> {
        let is_same = self.given(key).is_none_or(|value| value.as_f64() == Some(supported));
        if is_same { Ok(()) } else { self.only(key, supported.into()) }
    }
}
