//! Writes checkpoints to the worker's disk while training goes on.

use std::fs;
use std::path::Path;

use anyhow::Result;
use coord_job::{Report, SaveReason, checkpoint_folder};
use coord_trainer::Snapshot;

use crate::link::Reporter;

/// Reports [`Report::Saved`] when the files are written, or could not be.
pub fn write_in_background(
    snapshot: Result<Snapshot>,
    job_folder: &Path,
    step: u64,
    reason: SaveReason,
    reporter: Reporter,
) {
    let folder = job_folder.join(checkpoint_folder(step));
    std::thread::spawn(move || {
        let files = snapshot.and_then(|snapshot| write(&snapshot, &folder));
        reporter.report(Report::Saved {
            step,
            reason,
            files: files.map_err(|error| format!("{error:#}")),
        });
    });
}

fn write(snapshot: &Snapshot, folder: &Path) -> Result<Vec<String>> {
    fs::create_dir_all(folder)?;
    snapshot.write(folder)?;
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// The worker removes whatever this leaves when the job ends.
pub fn discard(job_folder: &Path, step: u64) {
    let _ = fs::remove_dir_all(job_folder.join(checkpoint_folder(step)));
}
