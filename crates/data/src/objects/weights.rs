//! Weights by their name: a path, a model on the hub, or a folder in S3.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coord_checkpoint::{CONFIG_FILE, INDEX_FILE, OPTIMIZER_FILE, WEIGHTS_FILE, shards_of};
use coord_import::{ConfigCheck, Hub, Pretrained};
use coord_mirror::newest_checkpoint;
use coord_store::{Bucket, Object, Url};

const WEIGHT_ENDINGS: [&str; 6] = [".safetensors", ".bin", ".index", ".pt", ".pth", ".ckpt"];

/// Weights that are not on this machine are downloaded only if their configuration passes `check`.
pub fn find_weights(name: &Path, check: ConfigCheck<'_>) -> Result<Pretrained> {
    let hub = Hub::new(|variable| std::env::var(variable).ok());
    Pretrained::find(&download(name, check)?, &hub, check)
}

/// A path as it is. For the URL of a model's or a job's folder, a copy of that model.
fn download(name: &Path, check: ConfigCheck<'_>) -> Result<PathBuf> {
    let Some(url) = Url::parse(name)? else { return Ok(name.into()) };
    let bucket = Bucket::of(&url)?;
    let folder = newest_checkpoint(&bucket, &url)?.unwrap_or(url);
    let objects = bucket.list(&folder)?;
    let mut named: Vec<_> = objects.iter().map(|object| (object.url.file_name(), object)).collect();
    named.retain(|(name, _)| *name != OPTIMIZER_FILE && !name.contains('\\'));
    // Where the bucket forbids deleting, an export that was replaced leaves these empty.
    named.retain(|(name, object)| object.bytes > 0 || ![WEIGHTS_FILE, INDEX_FILE].contains(name));
    let is_weights = |name: &str| WEIGHT_ENDINGS.iter().any(|end| name.ends_with(end));
    ensure!(
        named.iter().any(|(name, object)| is_weights(name) && object.bytes > 0),
        "there are no weights there. Name the folder of a model or of a job, not a file in it"
    );
    // Only beside Hugging Face's files is a `config.json` sure to be the model's.
    let is_hugging_faces = |name: &str| name.ends_with(".safetensors") || name.ends_with(".bin");
    if let Some(&config) = named.iter().find(|(name, _)| *name == CONFIG_FILE)
        && named.iter().any(|(name, _)| is_hugging_faces(name))
    {
        check(&bucket.cached(&[config])?.join(CONFIG_FILE))?;
    }
    if let Some(wanted) = safetensors_among(&bucket, &named)? {
        named.retain(|(name, _)| !is_weights(name) || wanted.iter().any(|it| it.ends_with(name)));
    }
    bucket.cached(&named)
}

/// The files that will be read, if they are safetensors. A published folder may hold the same
/// weights again, as Mistral's consolidated.safetensors or as PyTorch's files.
fn safetensors_among(bucket: &Bucket, named: &[(&str, &Object)]) -> Result<Option<Vec<PathBuf>>> {
    let find = |wanted: &str| named.iter().find(|(name, _)| *name == wanted);
    if find(WEIGHTS_FILE).is_some() {
        return Ok(Some(vec![WEIGHTS_FILE.into()]));
    }
    let Some(&index) = find(INDEX_FILE) else { return Ok(None) };
    Ok(shards_of(&bucket.cached(&[index])?.join(INDEX_FILE)).ok())
}
