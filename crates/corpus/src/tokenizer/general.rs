//! A pipeline in the `tokenizers` crate.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::models::unigram::Unigram;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::pipeline::Pipeline;
use super::steps::Steps;

pub fn load(pipeline: &Pipeline) -> Result<tokenizers::Tokenizer> {
    // The crate panics at some damaged files.
    let built = catch_unwind(AssertUnwindSafe(|| build(pipeline)));
    built.unwrap_or_else(|_| Err("the file is damaged".into())).map_err(|error| anyhow!(error))
}

/// Step by step, since the crate's own reading makes several copies of the vocabulary.
fn build(pipeline: &Pipeline) -> tokenizers::Result<tokenizers::Tokenizer> {
    let model = pipeline.model();
    let mut model: ModelWrapper = match model["type"].as_str() {
        Some("Unigram") => Unigram::deserialize(&*model)?.into(),
        Some("BPE") => BPE::deserialize(&*model)?.into(),
        _ => serde_json::from_str(&model.to_string())?,
    };
    if let ModelWrapper::BPE(model) = &mut model {
        // Dropping merges at random is for another kind of training.
        model.dropout = None;
    }
    let Steps { normalizer, pre_tokenizer, .. } = &pipeline.steps;
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    let normalizer: Option<NormalizerWrapper> = serde_json::from_str(&normalizer.to_string())?;
    tokenizer.with_normalizer(normalizer)?;
    let splitter: Option<PreTokenizerWrapper> = serde_json::from_str(&pre_tokenizer.to_string())?;
    tokenizer.with_pre_tokenizer(splitter);
    tokenizer.add_tokens(pipeline.added.values().cloned())?;
    tokenizer.set_encode_special_tokens(pipeline.splits_special_tokens());
    Ok(tokenizer)
}
