//! `shard-tool`'s `--output_dir` in S3.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_job::{OrRefuse, refuse};
use coord_mirror::remove_abandoned;
use coord_shard_tool::Kind;
use coord_store::{Bucket, Object, PROBE_FILE, Url, own_folder};

/// Lies in a folder from the first change to its shards until the last.
const INCOMPLETE_MARK: &str = "_incomplete";
/// Takes the place of a mark that may not be deleted. Its length tells it apart in a listing.
const LIFTED_MARK: &str = "The upload is complete. This object may be deleted.\n";

pub fn marks_incomplete(object: &Object) -> bool {
    object.url.file_name() == INCOMPLETE_MARK && object.bytes != LIFTED_MARK.len() as u64
}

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
    let mut bucket = Bucket::of(&url).or_refuse()?;
    let mut earlier = bucket.list(&url).or_refuse()?;
    let was_cut_short = earlier.iter().any(marks_incomplete);
    earlier.retain(|object| ![INCOMPLETE_MARK, PROBE_FILE].contains(&object.url.file_name()));
    if let Some(object) = earlier.first().filter(|_| !overwrite && !was_cut_short) {
        refuse!("{} exists; choose an empty place, or add --overwrite", object.url);
    }
    let may_delete = bucket.probe(&url).or_refuse()?;
    // Always the same one, so that a run which was interrupted resumes.
    let folder = own_folder(&url)?.with_added_extension("shards");
    remove_abandoned(&folder);
    let result = write(&folder, true)?;
    let names = fs::read_dir(&folder)?.flatten().filter_map(|it| it.file_name().into_string().ok());
    let names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    let surplus = surplus(&earlier, &names);
    if let Some(object) = surplus.first().filter(|_| !may_delete) {
        fs::remove_dir_all(&folder)?;
        refuse!(
            "{} would be left among the new shards, since deleting is not allowed there. Choose an empty place as --output_dir",
            object.url
        );
    }
    upload(&bucket, &folder, &names, &url, &surplus).with_context(|| {
        format!("the shards are in {}, and not yet in {url}; run this again", folder.display())
    })?;
    fs::remove_dir_all(&folder)?;
    Ok(result)
}

/// The `earlier` shards of the same kind, and their manifest, that none of `names` replaces.
fn surplus<'a>(earlier: &'a [Object], names: &[String]) -> Vec<&'a Object> {
    let kind = names.iter().find_map(|name| Kind::of(name));
    let is_outdated = |name: &str| kind.is_some() && Kind::of(name) == kind;
    let is_surplus = |name: &str| is_outdated(name) && !names.iter().any(|it| it == name);
    earlier.iter().filter(|object| is_surplus(object.url.file_name())).collect()
}

fn upload(
    bucket: &Bucket,
    folder: &Path,
    names: &[String],
    url: &Url,
    surplus: &[&Object],
) -> Result<()> {
    let mark = url.join(INCOMPLETE_MARK)?;
    bucket.put(&mark, vec![])?;
    bucket.abort_uploads(url, |name| Kind::of(name).is_some());
    for Object { url, .. } in surplus {
        ensure!(bucket.try_delete(url)?, "{url} is of an earlier run. Delete it");
    }
    names.iter().try_for_each(|name| bucket.upload(&folder.join(name), &url.join(name)?))?;
    if bucket.try_delete(&mark)? { Ok(()) } else { bucket.put(&mark, LIFTED_MARK.into()) }
}
