//! Raw text becomes shards in the job's folder, once.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use coord_job::ModelSpec;
use coord_shard_tool::{Preparation, prepare};
use serde_json::{Value, json};

use super::model::dimension;
use super::own_shards::{Places, SHARDS, hash};
use super::tokenizer::Tokenizer;
use crate::cli::launch_flags::LaunchFlags;

pub fn shards(
    inputs: Vec<PathBuf>,
    flags: &LaunchFlags,
    tokenizer: &Tokenizer,
    model: &ModelSpec,
    places: &Places,
) -> Result<Vec<PathBuf>> {
    let positions = dimension(model, "max_position_embeddings")?;
    let max_seq_length = flags.max_seq_length.unwrap_or(positions.min(128));
    ensure!(
        max_seq_length <= positions,
        "--max_seq_length {max_seq_length} is longer than the model's {positions} positions. Lower it, or raise max_position_embeddings"
    );
    let mut vocab_file = None;
    if let Some(loaded) = tokenizer.loaded() {
        fs::write(vocab_file.insert(places.scratch.join("given-vocab.txt")), loaded.stored().0)?;
    }
    let preparation = Preparation {
        inputs,
        output_dir: places.draft(),
        vocab_file,
        vocab_size: dimension(model, "vocab_size")?,
        lower_case: tokenizer.lower_case(),
        max_seq_length,
        max_predictions_per_seq: flags
            .max_predictions_per_seq
            .unwrap_or((max_seq_length * 15).div_ceil(100)),
        dupe_factor: flags.dupe_factor.unwrap_or(10),
        seed: flags.seed,
        shards: SHARDS,
    };
    places.shards(&describe(&preparation)?, || prepare(preparation).map(drop))
}

/// Everything that decides the shards.
fn describe(preparation: &Preparation) -> Result<Value> {
    let texts = preparation.inputs.iter().map(|path| hash(path)).collect::<Result<Vec<_>>>()?;
    let vocabulary =
        preparation.vocab_file.as_deref().map_or(Ok(preparation.vocab_size as u64), hash)?;
    Ok(json!({
        "format_version": 1,
        "text": texts,
        "vocabulary": vocabulary,
        "--do_lower_case": preparation.lower_case,
        "--max_seq_length": preparation.max_seq_length,
        "--max_predictions_per_seq": preparation.max_predictions_per_seq,
        "--dupe_factor": preparation.dupe_factor,
        "--seed": preparation.seed,
    }))
}
