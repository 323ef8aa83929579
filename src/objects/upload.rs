//! `shard-tool`'s `--output_dir` in S3.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{OrRefuse, refuse};
use coord_records::MANIFEST_FILE;
use coord_store::{Bucket, Object, Url, own_folder};

/// Lies in a folder from the first change to its shards until the last.
pub const INCOMPLETE_MARK: &str = "_incomplete";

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
    let was_cut_short = earlier.iter().any(|object| object.url.file_name() == INCOMPLETE_MARK);
    if let Some(object) = earlier.first().filter(|_| !overwrite && !was_cut_short) {
        refuse!("{} exists; choose an empty place, or add --overwrite", object.url);
    }
    // Always the same one, so that a run which was interrupted resumes.
    let folder = own_folder(&url)?.with_added_extension("shards");
    let result = write(&folder, true)?;
    upload(&bucket, &folder, &url, &earlier).with_context(|| {
        format!("the shards are in {}, and not yet in {url}; run this again", folder.display())
    })?;
    fs::remove_dir_all(&folder)?;
    Ok(result)
}

/// Of the `earlier` objects, only shards of the same kind and their manifest are removed.
fn upload(bucket: &Bucket, folder: &Path, url: &Url, earlier: &[Object]) -> Result<()> {
    let names = fs::read_dir(folder)?.flatten().filter_map(|it| it.file_name().into_string().ok());
    let names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    let kind = names.iter().find_map(|name| kind_of(name));
    let is_replaced = |name: &str| match kind_of(name) {
        None => name == MANIFEST_FILE && kind == Some("tfrecord"),
        other => other == kind,
    };
    let mark = url.join(INCOMPLETE_MARK)?;
    bucket.put(&mark, vec![])?;
    let mut replaced = earlier.iter().filter(|object| is_replaced(object.url.file_name()));
    replaced.try_for_each(|object| bucket.delete(&object.url))?;
    names.iter().try_for_each(|name| bucket.upload(&folder.join(name), &url.join(name)?))?;
    bucket.delete(&mark)
}

/// The extension, if it is named as `shard-tool` names its shards.
fn kind_of(name: &str) -> Option<&str> {
    let (number, extension) = name.strip_prefix("shard-")?.split_once('.')?;
    (number.len() >= 5 && number.bytes().all(|byte| byte.is_ascii_digit())).then_some(extension)
}
