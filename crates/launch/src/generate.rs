//! `coord generate`: how a causal model goes on with a text.

use std::hash::{BuildHasher, RandomState};
use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{CONFIG_FILE, GENERATION_FILE};
use coord_config::small_file;
use coord_job::random::derive;
use coord_job::{ModelSpec, OrRefuse, TokenLayout};
use coord_model::{Catalogue, Generator, Registry};
use coord_telemetry::output::ignore_broken_pipe;
use coord_telemetry::printable;
use serde_json::Value;

use crate::model::token_ids;
use crate::saved_model::SavedModel;

pub struct Sampling {
    pub max_new_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// `None` gives another text each time.
    pub seed: Option<u64>,
}

/// Prints the continuation of `prompt` alone, as it is made.
pub fn generate(dir: &Path, prompt: &str, sampling: &Sampling, registry: &Registry) -> Result<()> {
    let check = |spec: &ModelSpec| {
        // A user's own model may have no task of its name. Its attention then shows whether it can.
        let catalogue = Catalogue(registry);
        ensure!(
            !catalogue.has_task(&spec.task)
                || catalogue.text_layout(spec) == Some(TokenLayout::Packed),
            "{} holds a {} model, which does not predict the next token. Use coord fill-mask",
            dir.display(),
            spec.task
        );
        Ok(())
    };
    let model = SavedModel::open(dir, registry, check).or_refuse()?;
    ignore_broken_pipe(go_on(&model, prompt, sampling))
}

fn go_on(model: &SavedModel<'_>, prompt: &str, sampling: &Sampling) -> Result<()> {
    let tokenizer = &model.tokenizer;
    let mut unread = tokenizer.encode(prompt).or_refuse()?;
    // A chat template spells the start token out.
    if let Some(start) = tokenizer.document_start().filter(|start| unread.first() != Some(start)) {
        unread.insert(0, start);
    }
    if unread.is_empty() {
        unread.push(tokenizer.causal_specials().start);
    }
    // The last token is only written, so it needs no position.
    let room = model.room_after(&unread).or_refuse()? + 1;
    let ends = end_tokens(model).or_refuse()?;
    let seed = sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(0));

    // Whether a token starts with a space may depend on the text before it.
    let mut text = tokenizer.decode(&unread).into_bytes();
    let mut shown = text.len();
    let has_ended = model.run(|cpu, model| {
        let mut generator = Generator::load(cpu, model)?;
        for step in 0..sampling.max_new_tokens.min(room) {
            let draw = (derive(seed, step as u64) >> 11) as f64 / (1_u64 << 53) as f64;
            let token = choose(&generator.read(&unread)?, sampling.temperature, draw);
            if ends.contains(&token) {
                return Ok(true);
            }
            // Some models have more rows than tokens, and those spell nothing.
            if tokenizer.token(token).is_some() {
                tokenizer.push_text(token, &mut text);
            }
            let whole = whole_characters(&text[shown..]);
            show(whole)?;
            shown += whole.len();
            unread = vec![token];
        }
        Ok(false)
    })?;
    show(&[&text[shown..], b"\n"].concat())?;
    if !has_ended && room < sampling.max_new_tokens {
        tracing::warn!("the text stops after {room} new tokens, where the model's positions end");
    }
    Ok(())
}

/// The token that ends a document, and those at which the model's own files say to stop.
fn end_tokens(model: &SavedModel<'_>) -> Result<Vec<u32>> {
    let mut ends = vec![model.tokenizer.causal_specials().end];
    for path in [CONFIG_FILE, GENERATION_FILE].iter().filter_map(|it| model.weights.beside(it)) {
        let config: Value = serde_json::from_str(&small_file::read_text(&path)?)
            .with_context(|| format!("{} is not JSON", path.display()))?;
        ends.extend(token_ids(&config["eos_token_id"]));
    }
    Ok(ends)
}

/// `draw` is at least 0 and below 1.
fn choose(logits: &[f32], temperature: f64, draw: f64) -> u32 {
    let best =
        (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
    if temperature == 0.0 {
        return best as u32;
    }
    let odds = logits.iter().map(|logit| (f64::from(logit - logits[best]) / temperature).exp());
    let mut left = draw * odds.clone().sum::<f64>();
    let chosen = odds.into_iter().position(|odds| {
        left -= odds;
        left < 0.0
    });
    chosen.unwrap_or(best) as u32
}

/// All but the bytes at the end that the next token may complete, as often happens in Chinese.
fn whole_characters(bytes: &[u8]) -> &[u8] {
    let doubtful = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    &bytes[..bytes.len() - doubtful]
}

/// A model's text must not steer the terminal.
fn show(bytes: &[u8]) -> Result<()> {
    let mut text = String::from_utf8_lossy(bytes).into_owned();
    let mut out = std::io::stdout();
    if out.is_terminal() {
        text = text.split('\n').map(printable).collect::<Vec<_>>().join("\n");
    }
    out.write_all(text.as_bytes())?;
    Ok(out.flush()?)
}
