//! Temporary files and folders that do not pile up when programs are killed. Each holds a lock
//! while it is in use, and making one removes those with its prefix that hold none.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use tempfile::{NamedTempFile, TempDir, TempPath};

use crate::files;

const FOLDER_PREFIX: &str = "coord-temporary-";
const FOLDER_LOCK: &str = ".lock";

/// A folder for this user alone, which goes when this is dropped.
pub struct Folder {
    _lock: File,
    folder: TempDir,
}

impl Folder {
    /// Among the system's temporary files.
    pub fn new() -> io::Result<Self> {
        Self::within(&std::env::temp_dir())
    }

    pub fn within(parent: &Path) -> io::Result<Self> {
        remove_abandoned(parent, FOLDER_PREFIX);
        let folder = files::temporary(0o700).prefix(FOLDER_PREFIX).tempdir_in(parent)?;
        // The lock gets its name once it is held, so the folder never looks abandoned.
        let draft = folder.path().join("draft-lock");
        let lock = files::open_lock(&draft)?;
        let _ = files::try_lock(&lock);
        fs::rename(draft, folder.path().join(FOLDER_LOCK))?;
        Ok(Self { _lock: lock, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// A file beside `target`, which is to take that name once it is whole.
pub fn draft_of(target: &Path) -> io::Result<NamedTempFile> {
    let parent = files::parent_of(target);
    // Short enough to leave room within a name's 255 bytes.
    let name: String =
        target.file_name().unwrap_or_default().to_string_lossy().chars().take(56).collect();
    let prefix = format!(".partial-{name}-");
    remove_abandoned(parent, &prefix);
    let draft = files::temporary(0o666).prefix(&prefix).tempfile_in(parent)?;
    let _ = files::try_lock(draft.as_file());
    Ok(draft)
}

/// Gives a whole draft its name, as [`files::rename`] does. One that fails is removed.
pub fn publish(draft: TempPath, target: &Path) -> io::Result<()> {
    let draft = draft.keep()?;
    files::rename(&draft, target).inspect_err(|_| _ = fs::remove_file(&draft))
}

fn remove_abandoned(parent: &Path, prefix: &str) {
    let is_free = |lock: &Path| {
        // Opening a pipe would wait for its writer.
        lock.symlink_metadata().is_ok_and(|it| it.is_file())
            && (File::open(lock).map_err(TryLockError::Error))
                .and_then(|lock| files::try_lock_shared(&lock))
                .is_ok()
    };
    for entry in
        files::entries(parent).filter(|it| it.file_name().to_string_lossy().starts_with(prefix))
    {
        let path = entry.path();
        if is_free(&path) {
            let _ = fs::remove_file(path);
        } else if is_free(&path.join(FOLDER_LOCK)) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_goes_once_its_writer_has() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("model");
        let (file, abandoned) = draft_of(&target).unwrap().keep().unwrap();
        let second = draft_of(&target).unwrap();
        assert!(abandoned.exists());
        drop(file);
        draft_of(&target).unwrap();
        assert!(!abandoned.exists() && second.path().exists());
    }
}
