//! The working folders that launches and `shard-tool` leave on this machine. None that holds the
//! only copy of a checkpoint is ever removed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coord_checkpoint::OPTIMIZER_FILE;
use coord_folder::checkpoints::{FINAL_FOLDER, remove_unseen};
use coord_folder::status::has_coordinator;
use coord_job::checkpoint_folder;

/// The steps of the folder's checkpoints that the bucket has too, one a line.
const UPLOADED_FILE: &str = ".coord-uploaded";
const REMOVED_EXTENSION: &str = "removed";
const MAX_IDLE: Duration = Duration::from_secs(14 * 24 * 3600);

pub fn note_uploaded(folder: &Path, steps: &[u64]) {
    let lines: String = steps.iter().map(|step| format!("{step}\n")).collect();
    // Without it, the folder is only kept longer.
    let _ = fs::write(folder.join(UPLOADED_FILE), lines);
}

fn uploaded(folder: &Path) -> Vec<u64> {
    let text = fs::read_to_string(folder.join(UPLOADED_FILE)).unwrap_or_default();
    text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.parse().ok()).collect()
}

/// For a folder whose last upload is complete.
pub fn remove_uploaded(folder: &Path) {
    uploaded(folder).into_iter().for_each(|step| remove_unseen(folder, step));
    let hidden = folder.join(FINAL_FOLDER).with_extension(REMOVED_EXTENSION);
    let _ =
        fs::rename(folder.join(FINAL_FOLDER), &hidden).and_then(|()| fs::remove_dir_all(hidden));
    note_uploaded(folder, &[]);
}

/// Moves it out of sight first, so that `coord status` and `coord logs` never read half a job.
pub fn remove(folder: &Path) {
    let hidden = folder.with_added_extension(REMOVED_EXTENSION);
    // Windows renames no folder in which a file is open.
    let _ = fs::remove_dir_all(if fs::rename(folder, &hidden).is_ok() { &hidden } else { folder });
}

/// Removes those beside `own` in which nothing has been written for two weeks.
pub fn remove_abandoned(own: &Path) {
    let folders = own.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    for folder in folders.map(|entry| entry.path()).filter(|folder| folder != own) {
        if folder.extension().is_some_and(|it| it == REMOVED_EXTENSION) {
            let _ = fs::remove_dir_all(&folder);
        } else if folder.is_dir() {
            let uploaded = uploaded(&folder).into_iter().map(checkpoint_folder);
            let uploaded: Vec<_> = uploaded.map(|name| folder.join(name)).collect();
            if is_spare(&folder, &uploaded) && !has_coordinator(&folder) {
                remove(&folder);
            }
        }
    }
}

/// A checkpoint may also lie with a worker whose state is in the folder.
fn is_spare(path: &Path, uploaded: &[PathBuf]) -> bool {
    let Ok(found) = path.symlink_metadata() else { return false };
    let is_idle = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|it| it > MAX_IDLE));
    if !found.is_dir() {
        let is_uploaded = || uploaded.iter().any(|checkpoint| path.starts_with(checkpoint));
        return is_idle && (!path.ends_with(OPTIMIZER_FILE) || is_uploaded());
    }
    let is_spare = |entry: fs::DirEntry| is_spare(&entry.path(), uploaded);
    is_idle && fs::read_dir(path).is_ok_and(|mut inside| inside.all(|it| it.is_ok_and(is_spare)))
}
