//! `coord fill-mask`: the tokens that a model expects where a text is masked.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::CONFIG_FILE;
use coord_cpu::CpuBackend;
use coord_data::find_weights;
use coord_import::Pretrained;
use coord_job::{ModelSpec, OrRefuse, Refusal, TokenLayout};
use coord_model::{Catalogue, Query, Registry};
use coord_shard_tool::Tokenizer;

use crate::model::read_config;

/// Prints the `top` tokens for each mask in `text`, of the model that `dir` names.
pub fn fill_mask(dir: &Path, text: &str, top: usize, registry: &Registry) -> Result<()> {
    let (weights, spec, tokenizer) = open(dir, registry).or_refuse()?;
    let query = query(text, &tokenizer).or_refuse()?;
    let scratch = coord_os::temporary::Folder::new().context("cannot make a temporary folder")?;
    let file = weights.to_safetensors(scratch.path()).or_refuse()?;
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(8));
    let folder = file.parent().context("the weights lie in no folder")?;
    let logits = query.logits(&mut CpuBackend::new(threads)?, registry, &spec, folder);
    let logits = logits.map_err(|error| match error.downcast() {
        // The file may be a conversion, which the user has never seen.
        Ok(Refusal(message)) => {
            let [own, read] = [weights.path(), &file].map(|path| path.display().to_string());
            Refusal(message.replace(&read, &own)).into()
        }
        Err(error) => error,
    });
    let logits = logits.with_context(|| dir.display().to_string())?;
    let mut out = coord_telemetry::output::Stdout;
    for (mask, logits) in logits.iter().enumerate() {
        if mask > 0 {
            writeln!(out)?;
        }
        for (id, probability) in ranked(logits).into_iter().take(top) {
            writeln!(out, "{probability:.4}  {}", spelling(&tokenizer, id))?;
        }
    }
    Ok(())
}

fn open(dir: &Path, registry: &Registry) -> Result<(Pretrained, ModelSpec, Tokenizer)> {
    let weights = find_weights(dir, &|config| masked_model(dir, config, registry).map(drop));
    let weights = weights.with_context(|| dir.display().to_string())?;
    weights.check_files()?;
    let config = weights.beside(CONFIG_FILE);
    let config = config.with_context(|| format!("{} holds no {CONFIG_FILE}", dir.display()))?;
    let spec = masked_model(dir, &config, registry)?;
    Ok((weights, spec, Tokenizer::load(config.parent().unwrap_or(dir), None)?))
}

fn masked_model(dir: &Path, config: &Path, registry: &Registry) -> Result<ModelSpec> {
    let catalogue = Catalogue(registry);
    let spec = read_config(config, registry)?;
    ensure!(
        catalogue.text_layout(&spec) != Some(TokenLayout::Packed),
        "{} holds a {} model, which predicts the next token and knows no masks",
        dir.display(),
        spec.task
    );
    Ok(spec)
}

fn query(text: &str, tokenizer: &Tokenizer) -> Result<Query> {
    let specials = tokenizer.specials();
    let mask = specials.mask.context("the model's vocabulary has no [MASK] or <mask>")?;
    let own = tokenizer.token(mask).unwrap_or_default();
    let ids = tokenizer.encode(&text.replace("[MASK]", own).replace("<mask>", own))?;
    let tokens = [&[specials.start], &ids[..], &[specials.end]].concat();
    let indices: Vec<_> = (0..tokens.len()).filter(|&index| tokens[index] == mask).collect();
    ensure!(!indices.is_empty(), "the text holds no {own}. Put one in place of a word");
    Ok(Query { tokens, indices })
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
