//! Uni-Core's LMDB files become token shards, with a record for each text.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coord_import::LmdbTexts;
use coord_job::MaskingSettings;
use coord_shard_tool::{TextShards, write_token_shards};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::own_shards::{OwnShards, SHARDS, hash};
use crate::preprocessing::{Preprocessing, RecordDefaults};
use crate::tokenizer::Tokenizer;

pub fn shards(
    files: &[PathBuf],
    how: &Preprocessing<'_>,
    tokenizer: &Tokenizer,
    own_shards: &OwnShards,
) -> Result<Vec<PathBuf>> {
    let Preprocessing { records, positions, .. } = how;
    let tokenizer = tokenizer.loaded().context("LMDB files need their dict.txt as --vocab_file")?;
    // The model's positions are what Uni-Core cuts texts to. Those of later models are far more.
    let longest = how.family.map_or(usize::MAX, |_| how.defaults().max_seq_length);
    let max_seq_length = records.max_seq_length.unwrap_or((*positions).min(longest));
    ensure!(
        max_seq_length >= 3,
        "a record of {max_seq_length} tokens holds no text. Allow 3 or more"
    );
    let probability = records.masked_lm_prob.unwrap_or(how.defaults().masked_lm_prob);
    let masking = MaskingSettings {
        probability,
        max_predictions: records
            .max_predictions_per_seq
            .unwrap_or((max_seq_length as f64 * probability).ceil() as usize),
        whole_word: records.do_whole_word_mask,
    };
    let databases = files.iter().map(|path| LmdbTexts::open(path)).collect::<Result<Vec<_>>>()?;
    let source = json!({
        "format_version": 1,
        "text": databases.iter().map(|texts| hash(texts.path())).collect::<Result<Vec<_>>>()?,
        "vocabulary": xxh3_64(tokenizer.tokens().join("\n").as_bytes()),
        "--do_lower_case": tokenizer.lower_case(),
        "--do_whole_word_mask": masking.whole_word.then_some(true),
        "--max_seq_length": max_seq_length,
        "--masked_lm_prob": Some(probability).filter(|&it| it != RecordDefaults::BERT.masked_lm_prob),
        "--max_predictions_per_seq": masking.max_predictions,
    });
    own_shards.shards(&source, || {
        let names: Vec<_> = files.iter().map(|path| path.display().to_string()).collect();
        let names = names.join(", ");
        tracing::info!("making shards of {names}");
        let wish =
            TextShards { output_dir: own_shards.draft(), shards: SHARDS, max_seq_length, masking };
        let written = write_token_shards(databases.into_iter().flatten(), tokenizer, &wish);
        written.map(drop).with_context(|| format!("cannot make shards of {names}"))
    })
}
