//! The folder of a run that was given no `--output_dir`.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_folder::{STATUS_FILE, WORKER_FOLDER, status};
use coord_os::files;

const FOLDER_PREFIX: &str = "coord-run-";
/// How many earlier runs keep their logs.
const KEPT: usize = 20;

/// Files that come back from the hosts must not end up where a restart of the machine clears them.
pub fn make(gets_files: bool) -> Result<PathBuf> {
    let parent = if gets_files { ".".into() } else { std::env::temp_dir() };
    let folder = files::temporary(0o700).prefix(FOLDER_PREFIX).tempdir_in(&parent);
    let folder = folder
        .with_context(|| {
            format!("cannot make a folder in {}. Give --output_dir", parent.display())
        })?
        .keep();
    if !gets_files {
        remove_old_logs(&parent, files::owner(&folder.metadata()?));
    }
    Ok(folder)
}

fn remove_old_logs(parent: &Path, user: u32) {
    let entries = files::entries(parent);
    let runs = entries.filter(|it| it.file_name().to_string_lossy().starts_with(FOLDER_PREFIX));
    let runs =
        runs.filter(|it| it.metadata().is_ok_and(|it| it.is_dir() && files::owner(&it) == user));
    let mut ended: Vec<_> = runs.map(|it| it.path()).filter(|it| holds_only_old_logs(it)).collect();
    ended.sort_by_cached_key(|it| Reverse(it.metadata().and_then(|it| it.modified()).ok()));
    ended.iter().skip(KEPT).for_each(|folder| _ = fs::remove_dir_all(folder));
}

fn holds_only_old_logs(folder: &Path) -> bool {
    let ours = [".coord-lock", ".coord-page", ".coord-scratch", "logs", STATUS_FILE, WORKER_FOLDER];
    // A run that was killed leaves its worker's state behind.
    let state = folder.join(WORKER_FOLDER);
    let is_ours = |entry: fs::DirEntry| ours.iter().any(|name| entry.file_name() == *name);
    fs::read_dir(folder).is_ok_and(|entries| entries.flatten().all(is_ours))
        && status::read(folder).is_ok_and(|it| it.restarts.is_some() && !it.state.is_under_way())
        && !coord_worker::is_in_use(&state)
        && !coord_worker::holds_uncollected(&state)
}
