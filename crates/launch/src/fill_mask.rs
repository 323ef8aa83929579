//! `coord fill-mask`: the tokens that a model expects where a text is masked.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_job::{ModelSpec, OrRefuse, TokenLayout};
use coord_model::{Catalogue, Predictor, Registry};
use coord_shard_tool::Tokenizer;

use crate::saved_model::SavedModel;

/// Prints the `top` tokens for each mask in `text`, of the model that `dir` names.
pub fn fill_mask(dir: &Path, text: &str, top: usize, registry: &Registry) -> Result<()> {
    let check = |spec: &ModelSpec| {
        ensure!(
            Catalogue(registry).text_layout(spec) != Some(TokenLayout::Packed),
            "{} holds a {} model, which predicts the next token and knows no masks. Use coord generate",
            dir.display(),
            spec.task
        );
        Ok(())
    };
    let model = SavedModel::open(dir, registry, check).or_refuse()?;
    let (tokens, masks) = encode(text, &model.tokenizer).or_refuse()?;
    model.room_after(&tokens).or_refuse()?;
    let logits = model.run(|cpu, model| {
        Predictor::load(cpu, model, tokens.len(), masks.len())?.logits(&tokens, &masks)
    })?;
    let mut out = coord_telemetry::output::Stdout;
    for (mask, logits) in logits.iter().enumerate() {
        if mask > 0 {
            writeln!(out)?;
        }
        for (id, probability) in ranked(logits).into_iter().take(top) {
            writeln!(out, "{probability:.4}  {}", spelling(&model.tokenizer, id))?;
        }
    }
    Ok(())
}

/// The tokens, and the indices of the masks among them.
fn encode(text: &str, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<usize>)> {
    let specials = tokenizer.specials();
    let mask = specials.mask.context("the model's vocabulary has no [MASK] or <mask>")?;
    let own = tokenizer.token(mask).unwrap_or_default();
    let ids = tokenizer.encode(&text.replace("[MASK]", own).replace("<mask>", own))?;
    let tokens = [&[specials.start], &ids[..], &[specials.end]].concat();
    let indices: Vec<_> = (0..tokens.len()).filter(|&index| tokens[index] == mask).collect();
    ensure!(!indices.is_empty(), "the text holds no {own}. Put one in place of a word");
    Ok((tokens, indices))
}

/// Each id with its probability, the likeliest first.
fn ranked(logits: &[f32]) -> Vec<(u32, f64)> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let odds = logits.iter().map(|logit| f64::from(logit - largest).exp());
    let total: f64 = odds.clone().sum();
    let mut ranked: Vec<_> = (0..).zip(odds.map(|odds| odds / total)).collect();
    ranked.sort_by(|left, right| right.1.total_cmp(&left.1));
    ranked
}

/// On one line: a byte-level token may be white space or a control character.
fn spelling(tokenizer: &Tokenizer, id: u32) -> String {
    let text = match tokenizer.token(id) {
        Some(token) if tokenizer.is_word_piece() => token.to_owned(),
        _ => tokenizer.decode(&[id]),
    };
    let word = text.strip_prefix(' ').unwrap_or(&text);
    let is_plain =
        !word.is_empty() && !word.contains(|it: char| it.is_whitespace() || it.is_control());
    if is_plain { word.to_owned() } else { format!("{text:?}") }
}
