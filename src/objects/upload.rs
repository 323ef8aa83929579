//! `shard-tool`'s `--output_dir` in S3.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{OrRefuse, refuse};
use coord_records::MANIFEST_FILE;
use coord_store::{Bucket, Url, own_folder};

/// Has `write` fill `output_dir`; or, for a URL, a folder of this machine that is then uploaded.
/// It is told the folder, and whether to replace what is there.
pub fn write_shards<T>(
    output_dir: &Path,
    overwrite: bool,
    write: impl FnOnce(&Path, bool) -> Result<T>,
) -> Result<T> {
    let Some(url) = Url::parse(output_dir).or_refuse()? else {
        return write(output_dir, overwrite);
    };
    let bucket = Bucket::of(&url).or_refuse()?;
    let earlier = bucket.list(&url).or_refuse()?;
    if let Some(object) = earlier.first().filter(|_| !overwrite) {
        refuse!("{} exists; choose an empty place, or add --overwrite", object.url);
    }
    // Always the same one, so that a run which was interrupted resumes.
    let folder = own_folder(&url)?.with_added_extension("shards");
    let result = write(&folder, true)?;

    let names = fs::read_dir(&folder)?.flatten().filter_map(|it| it.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    // The manifest vouches for the rest, so it is the first to go and the last to come.
    names.sort_by_key(|name| (name == MANIFEST_FILE, name.clone()));
    let is_stale = |name: &str| name.starts_with("shard-") && !names.iter().any(|new| new == name);
    let upload = || {
        bucket.delete(&url.join(MANIFEST_FILE)?)?;
        let mut stale = earlier.iter().filter(|object| is_stale(object.url.file_name()));
        stale.try_for_each(|object| bucket.delete(&object.url))?;
        names.iter().try_for_each(|name| bucket.upload(&folder.join(name), &url.join(name)?))
    };
    upload()
        .with_context(|| format!("the shards are in {}, and not yet in {url}", folder.display()))?;
    fs::remove_dir_all(&folder)?;
    Ok(result)
}
