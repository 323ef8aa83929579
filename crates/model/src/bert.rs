//! Shorthands for the built-in BERT.

use anyhow::Result;
use coord_job::ModelSpec;

use crate::{Catalogue, Registry};

/// One of Google's published sizes, such as `bert_base`.
pub fn preset(arch: &str, vocab_size: usize) -> Result<ModelSpec> {
    Catalogue(&Registry::builtin()).preset(arch, vocab_size, None)
}

/// Reads Google's `bert_config.json`, or Hugging Face's `config.json`.
pub fn from_json(text: &str) -> Result<ModelSpec> {
    Catalogue(&Registry::builtin()).parse(text)
}
