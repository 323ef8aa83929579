//! The copy of a user's code in which the ranks of `coord run --copy` work. What was sent goes with
//! the job. What the program wrote stays until a coordinator has collected and removed it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_proto::wire::{Listing, TreeEntry};
use coord_transport::copy_layout::{COPY, ROOT};
use coord_transport::tree::{self, Links, MAX_FILES};

/// In the job's folder: a line for each file that was sent.
pub const SENT_FILE: &str = "code.sent";

pub fn folder(job_folder: &Path) -> PathBuf {
    job_folder.join(ROOT).join(COPY)
}

fn line(entry: &TreeEntry) -> String {
    serde_json::json!([entry.path, entry.size, entry.modified_nanos]).to_string()
}

/// Notes that the coordinator has this file too, if it lies in the copy.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub fn note_sent(job_folder: &Path, file: &Path) -> Result<()> {
    let Some(path) = file.strip_prefix(folder(job_folder)).ok().and_then(Path::to_str) else {
        return Ok(());
    };
    let record = job_folder.join(SENT_FILE);
    let note = || {
        let line = line(&tree::entry(path.into(), &file.symlink_metadata()?)) + "\n";
        File::options().append(true).create(true).open(&record)?.write_all(line.as_bytes())
    };
    note().with_context(|| coord_os::files::cannot_write(&record))
}

/// The lines of the record.
fn sent(job_folder: &Path) -> HashSet<String> {
    let record = fs::read(job_folder.join(SENT_FILE)).unwrap_or_default();
    String::from_utf8_lossy(&record).lines().map(String::from).collect()
}

fn is_as_sent(sent: &HashSet<String>, copy: &Path, file: &Path) -> bool {
    let path = file.strip_prefix(copy).ok().and_then(Path::to_str);
    let found = path.zip(file.symlink_metadata().ok());
    found.is_some_and(|(path, found)| sent.contains(&line(&tree::entry(path.into(), &found))))
}

fn is_cache(path: &Path) -> bool {
    path.ends_with("__pycache__")
}

/// The files in the copy that are new or changed.
pub fn written(job_folder: &Path) -> Result<Listing> {
    let sent = sent(job_folder);
    let copy = folder(job_folder);
    let skip = |path: &Path| is_cache(path) || is_as_sent(&sent, &copy, path);
    tree::survey(&copy, Links::Keep, MAX_FILES, &skip)
}

/// The files that the program wrote through a path such as `../results`.
pub fn written_beside(job_folder: &Path) -> Result<Listing> {
    let copy = folder(job_folder);
    let skip = |path: &Path| is_cache(path) || path == copy;
    tree::survey(&job_folder.join(ROOT), Links::Keep, MAX_FILES, &skip)
}

/// The size of all that the program wrote, or `None` if there is nothing.
pub fn bytes_written(job_folder: &Path) -> Result<Option<u64>> {
    let listings = [written(job_folder)?, written_beside(job_folder)?];
    let has_any = listings.iter().any(|it| !it.entries.is_empty() || it.left_out.is_some());
    Ok(has_any.then(|| listings.iter().flat_map(|it| &it.entries).map(|it| it.size).sum()))
}

/// Removes what was sent.
pub fn prune(job_folder: &Path) {
    let sent = sent(job_folder);
    let copy = folder(job_folder);
    let lines = sent.iter().filter_map(|it| serde_json::from_str::<(String, u64, u64)>(it).ok());
    for (path, ..) in lines.filter(|(path, ..)| is_as_sent(&sent, &copy, &copy.join(path))) {
        let _ = tree::remove(&copy, &path);
    }
    let _ = fs::remove_file(job_folder.join(SENT_FILE));
}
