//! Weights by their name: a path, a model on the hub, or a folder in S3.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coord_checkpoint::{CONFIG_FILE, OPTIMIZER_FILE};
use coord_import::{ConfigCheck, Hub, Pretrained};
use coord_mirror::newest_checkpoint;
use coord_store::{Bucket, Url};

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
    bucket.cached(&named)
}
