//! Writes checkpoints to the worker's disk, while training goes on if they are in host memory.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{Report, SaveReason, StatePart, draft_folder};
use coord_os::files::{cannot_write, rename};
use coord_proto::wire::FolderWanted;
use coord_trainer::{NotFinite, Snapshot, Trainer};

use crate::backups::Listing;
use crate::job_folder::JobFolder;
use crate::reporter::Reporter;

const ATTEMPTS: usize = 3;

/// Writes a snapshot into a folder.
type Write<'a> = &'a mut dyn FnMut(&Path) -> Result<()>;

/// Reports [`Report::Saved`] when it is whole under its name, or could not be written.
pub fn save(
    trainer: &mut Trainer,
    (snapshot, read_from): (Result<Snapshot>, Option<Listing>),
    job_folder: JobFolder,
    (part, reason): (StatePart, SaveReason),
    reporter: Reporter,
) {
    let finish = move |written: Result<(u64, Write<'_>)>| {
        // Any other checkpoint is synced where it is collected.
        let is_only_copy = reason == SaveReason::Orphaned;
        let result = written.and_then(|it| persist(it, &job_folder, &part, is_only_copy));
        drop(read_from);
        if let Some(NotFinite(tensor)) = result.as_ref().err().and_then(|it| it.downcast_ref()) {
            reporter.report(Report::NotFinite { version: part.version, tensor: tensor.clone() });
        }
        let error = result.err().map(|error| format!("{error:#}"));
        reporter.report(Report::Saved { part, reason, error });
    };
    match snapshot {
        Ok(it) if it.is_on_device() => finish(Ok((it.bytes(), &mut |dir| trainer.write(&it, dir)))),
        Ok(it) => {
            _ = std::thread::spawn(move || finish(Ok((it.bytes(), &mut |dir| it.write(dir)))))
        }
        Err(error) => finish(Err(error)),
    }
}

/// Tries again if the folder went away during the write, or its disk was full: a stop has no second chance.
fn persist(
    (checkpoint_bytes, write): (u64, Write<'_>),
    job_folder: &JobFolder,
    StatePart { version, pieces }: &StatePart,
    sync: bool,
) -> Result<()> {
    use ErrorKind::{NotFound, QuotaExceeded, StaleNetworkFileHandle, StorageFull};
    let mut wanted = FolderWanted { checkpoint_bytes, was_full: false };
    let mut first_error = None;
    for _ in 0..ATTEMPTS {
        let folder = job_folder.with_free_space(wanted)?;
        let written = match pieces.is_sharded() {
            true => write_part(write, &folder.join(version.part_folder()), sync),
            false => write_whole(write, &folder, &folder.join(version.folder()), sync),
        };
        let Err(error) = written else { return Ok(()) };
        let kind = error.chain().find_map(|cause| cause.downcast_ref().map(io::Error::kind));
        first_error.get_or_insert(error);
        wanted.was_full = matches!(kind, Some(StorageFull | QuotaExceeded));
        if !wanted.was_full && !matches!(kind, Some(NotFound | StaleNetworkFileHandle)) {
            break;
        }
    }
    first_error.map_or(Ok(()), Err)
}

fn write_whole(write: Write<'_>, parent: &Path, folder: &Path, sync: bool) -> Result<()> {
    let draft = &parent.join(draft_folder(std::process::id()));
    // The draft of the last attempt has moved with the folder.
    let _ = fs::remove_dir_all(draft);
    let mut put_together = || {
        fs::create_dir(draft).with_context(|| cannot_write(folder))?;
        write(draft)?;
        rename(draft, folder).with_context(|| cannot_write(folder))
    };
    if !folder.exists() {
        put_together().inspect_err(|_| _ = fs::remove_dir_all(draft))?;
    }
    if sync { sync_all(folder) } else { Ok(()) }
}

/// The host's other ranks write into the same files, so only the worker clears up after a failure.
fn write_part(write: Write<'_>, folder: &Path, sync: bool) -> Result<()> {
    write(folder)?;
    if sync { sync_all(folder) } else { Ok(()) }
}

fn sync_all(folder: &Path) -> Result<()> {
    let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    for path in files.chain(folder.ancestors().take(2).map(Into::into)) {
        match coord_os::files::sync(&path) {
            // Another rank has renamed its receipt.
            Err(error) if error.kind() == ErrorKind::NotFound && folder.exists() => {}
            synced => synced.with_context(|| cannot_write(folder))?,
        }
    }
    Ok(())
}
