//! The copy of a user's code in which the ranks of `coord run --copy` work. What was sent goes with
//! the job. What the program wrote stays until a coordinator has collected and removed it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use coord_proto::wire::TreeEntry;
use coord_transport::tree;

/// In the job's folder.
pub const FOLDER: &str = "code";
/// Beside it: a line for each file that was sent.
pub const SENT_FILE: &str = "code.sent";

fn line(entry: &TreeEntry) -> String {
    serde_json::json!([entry.path, entry.size, entry.modified_nanos]).to_string()
}

/// Notes that the coordinator has this file too, if it lies in the copy.
#[cfg_attr(windows, allow(dead_code))]
pub fn note_sent(job_folder: &Path, file: &Path) -> Result<()> {
    let Some(path) = file.strip_prefix(job_folder.join(FOLDER)).ok().and_then(Path::to_str) else {
        return Ok(());
    };
    let record = job_folder.join(SENT_FILE);
    let note = || {
        let line = line(&tree::entry(path.into(), &file.symlink_metadata()?)) + "\n";
        File::options().append(true).create(true).open(&record)?.write_all(line.as_bytes())
    };
    note().with_context(|| format!("cannot write {}", record.display()))
}

/// The files that are as they were sent, and those that are new or changed.
pub fn sent_and_written(job_folder: &Path) -> Result<(Vec<TreeEntry>, Vec<TreeEntry>)> {
    let record = fs::read(job_folder.join(SENT_FILE)).unwrap_or_default();
    let sent: HashSet<_> = record.split(|&byte| byte == b'\n').collect();
    let is_cache = |path: &Path| path.ends_with("__pycache__");
    let entries = tree::list(&job_folder.join(FOLDER), tree::Links::Keep, &is_cache)?;
    Ok(entries.into_iter().partition(|entry| sent.contains(line(entry).as_bytes())))
}

/// Removes what was sent.
pub fn prune(job_folder: &Path) {
    if let Ok((sent, _)) = sent_and_written(job_folder) {
        sent.iter().for_each(|entry| _ = tree::remove(&job_folder.join(FOLDER), &entry.path));
        let _ = fs::remove_file(job_folder.join(SENT_FILE));
    }
}
