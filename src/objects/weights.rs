//! `--init_checkpoint` in S3.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coord_checkpoint::OPTIMIZER_FILE;
use coord_coordinator::mirror::newest_checkpoint;
use coord_store::{Bucket, Url};

/// A path as it is. For the URL of a model's or a job's folder, a copy of that model.
pub fn download_weights(name: &Path) -> Result<PathBuf> {
    let Some(url) = Url::parse(name)? else { return Ok(name.into()) };
    let bucket = Bucket::of(&url)?;
    let folder = newest_checkpoint(&bucket, &url)?.unwrap_or(url);
    let objects = bucket.list(&folder)?;
    let mut named: Vec<_> = objects.iter().map(|object| (object.url.file_name(), object)).collect();
    named.retain(|(name, _)| *name != OPTIMIZER_FILE && !name.contains('\\'));
    let is_weights =
        |name: &str| [".safetensors", ".bin", ".index"].iter().any(|end| name.ends_with(end));
    ensure!(
        named.iter().any(|(name, object)| is_weights(name) && object.bytes > 0),
        "there are no weights there. Name the folder of a model or of a job, not a file in it"
    );
    bucket.cached(&named)
}
