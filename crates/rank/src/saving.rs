//! Writes checkpoints to the worker's disk while training goes on.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{Report, SaveReason, StateVersion, draft_folder};
use coord_proto::wire::FolderWanted;
use coord_trainer::{NotFinite, Snapshot};

use crate::job_folder::JobFolder;
use crate::reporter::Reporter;

const ATTEMPTS: usize = 3;

/// Reports [`Report::Saved`] when the folder is whole under its name, or could not be written.
pub fn write_in_background(
    snapshot: Result<Snapshot>,
    job_folder: JobFolder,
    version: StateVersion,
    reason: SaveReason,
    reporter: Reporter,
) {
    std::thread::spawn(move || {
        // Any other checkpoint is synced where it is collected.
        let is_only_copy = reason == SaveReason::Orphaned;
        let result = snapshot.and_then(|it| persist(&it, &job_folder, version, is_only_copy));
        if let Some(NotFinite(tensor)) = result.as_ref().err().and_then(|it| it.downcast_ref()) {
            reporter.report(Report::NotFinite { version, tensor: tensor.clone() });
        }
        let error = result.err().map(|error| format!("{error:#}"));
        reporter.report(Report::Saved { version, reason, error });
    });
}

/// Tries again if the folder went away during the write, or its disk was full: a stop has no second chance.
fn persist(
    snapshot: &Snapshot,
    job_folder: &JobFolder,
    version: StateVersion,
    sync: bool,
) -> Result<()> {
    use ErrorKind::{NotFound, QuotaExceeded, StaleNetworkFileHandle, StorageFull};
    let mut wanted = FolderWanted { checkpoint_bytes: snapshot.bytes(), was_full: false };
    let mut first_error = None;
    for _ in 0..ATTEMPTS {
        let folder = job_folder.with_free_space(wanted)?;
        let draft = folder.join(draft_folder(std::process::id()));
        // The draft of the last attempt has moved with the folder.
        let _ = fs::remove_dir_all(&draft);
        let Err(error) = write(snapshot, &draft, &folder.join(version.folder()), sync) else {
            return Ok(());
        };
        let _ = fs::remove_dir_all(draft);
        let kind = error.chain().find_map(|cause| cause.downcast_ref().map(io::Error::kind));
        first_error.get_or_insert(error);
        wanted.was_full = matches!(kind, Some(StorageFull | QuotaExceeded));
        if !wanted.was_full && !matches!(kind, Some(NotFound | StaleNetworkFileHandle)) {
            break;
        }
    }
    first_error.map_or(Ok(()), Err)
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
