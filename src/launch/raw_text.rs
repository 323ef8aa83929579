//! Raw text becomes shards in the job's folder, once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_coordinator::folder::JobFolder;
use coord_job::ModelSpec;
use coord_shard_tool::{Preparation, prepare};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::model::dimension;
use super::tokenizer::Tokenizer;
use crate::cli::launch_flags::LaunchFlags;

/// The same for any number of ranks, so that the run is too.
const SHARDS: usize = 64;
const SHARDS_FOLDER: &str = "shards";
/// Says what the shards beside it were made from.
const SOURCE_FILE: &str = ".source.json";

/// What this needs to know of the job's folder.
pub struct Places {
    pub output_dir: PathBuf,
    scratch: PathBuf,
    has_trained: bool,
}

impl Places {
    pub fn of(folder: &JobFolder) -> Result<Self> {
        Ok(Self {
            output_dir: folder.path().into(),
            scratch: folder.scratch(),
            has_trained: folder.recipe()?.is_some(),
        })
    }
}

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
        output_dir: places.scratch.join(SHARDS_FOLDER),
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
    let folder = places.output_dir.join(SHARDS_FOLDER);
    let source = describe(&preparation)?;
    if !can_reuse(&folder, &source, places)? {
        let draft = preparation.output_dir.clone();
        prepare(preparation)?;
        fs::write(draft.join(SOURCE_FILE), source.to_string())?;
        File::open(draft.join(SOURCE_FILE))?.sync_all()?;
        let _ = fs::remove_dir_all(&folder);
        fs::rename(draft, &folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let mut shards =
        fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    shards.retain(|path| path.extension().is_some_and(|extension| extension == "tfrecord"));
    shards.sort();
    Ok(shards)
}

/// False if there are no shards yet, or only ones of ours on which nothing was trained.
fn can_reuse(folder: &Path, source: &Value, places: &Places) -> Result<bool> {
    if !folder.exists() {
        return Ok(false);
    }
    let stored: Option<Value> = fs::read(folder.join(SOURCE_FILE))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let stored = stored.with_context(|| {
        format!("{} is in the way of the shards for this text. Give it as --input_file, or choose another --output_dir", folder.display())
    })?;
    let changed =
        source.as_object().into_iter().flatten().filter(|(key, value)| stored[key] != **value);
    let changed: Vec<_> = changed.map(|(key, _)| key.as_str()).collect();
    ensure!(
        changed.is_empty() || !places.has_trained,
        "{} holds a different job: its shards were made with another {}. Resume it with its own settings, or choose another --output_dir, where --init_checkpoint can name its model",
        places.output_dir.display(),
        changed.join(" and ")
    );
    Ok(changed.is_empty())
}

/// Everything that decides the shards. Files count by their contents, not their names.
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

fn hash(path: &Path) -> Result<u64> {
    let mut hasher = Xxh3::new();
    let copied = File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hasher));
    copied.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hasher.digest())
}
