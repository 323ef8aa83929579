//! Writes checkpoints to the worker's disk while training goes on.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{Report, SaveReason, Stamp, draft_folder};
use coord_trainer::Snapshot;

use crate::link::Reporter;

/// Reports [`Report::Saved`] when the folder is whole under its name, or could not be written.
pub fn write_in_background(
    snapshot: Result<Snapshot>,
    job_folder: &Path,
    stamp: Stamp,
    reason: SaveReason,
    reporter: Reporter,
) {
    let draft = job_folder.join(draft_folder(std::process::id()));
    let folder = job_folder.join(stamp.folder());
    std::thread::spawn(move || {
        // Any other checkpoint is synced where it is collected.
        let is_only_copy = reason == SaveReason::Orphaned;
        let result = snapshot.and_then(|snapshot| write(&snapshot, &draft, &folder, is_only_copy));
        let _ = fs::remove_dir_all(draft);
        let error = result.err().map(|error| format!("{error:#}"));
        reporter.report(Report::Saved { stamp, reason, error });
    });
}

fn write(snapshot: &Snapshot, draft: &Path, folder: &Path, sync: bool) -> Result<()> {
    let unwritable = || format!("cannot write {}", folder.display());
    if !folder.exists() {
        fs::create_dir(draft).with_context(unwritable)?;
        snapshot.write(draft)?;
        fs::rename(draft, folder).with_context(unwritable)?;
    }
    if sync {
        let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        for path in files.chain(folder.ancestors().take(2).map(Into::into)) {
            coord_os::files::sync(&path).with_context(unwritable)?;
        }
    }
    Ok(())
}
