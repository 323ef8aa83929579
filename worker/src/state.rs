//! The state folder: a lock, the block cache, and the jobs' files.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const LOCK_FILE: &str = "worker.lock";
const JOBS_FOLDER: &str = "jobs-1";

pub struct StateFolder {
    root: PathBuf,
    _lock: File,
}

impl StateFolder {
    pub fn claim(root: &Path) -> Result<Self> {
        let unusable = || {
            format!(
                "cannot use {} as --state-dir. Name a folder that this user may write",
                root.display()
            )
        };
        fs::create_dir_all(root).with_context(unusable)?;
        let root = coord_os::files::full_path(root).with_context(unusable)?;
        let lock = File::create(root.join(LOCK_FILE)).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another worker is using {}. Give each worker its own --state-dir",
                    root.display()
                )
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn cache(&self) -> PathBuf {
        self.root.join("block-cache")
    }

    /// Holds a folder for each job. The number is the version of their format.
    pub fn jobs(&self) -> PathBuf {
        self.root.join(JOBS_FOLDER)
    }

    /// Removes what a worker that was killed left half done.
    pub fn tidy(&self) {
        for job in fs::read_dir(self.jobs()).into_iter().flatten().flatten() {
            crate::job::store::tidy(&job.path());
        }
    }
}

/// Whether a worker is running on this state folder.
pub fn is_in_use(root: &Path) -> bool {
    File::open(root.join(LOCK_FILE))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Whether the state folder holds a checkpoint that no coordinator has collected.
pub fn holds_checkpoints(root: &Path) -> bool {
    fs::read_dir(root.join(JOBS_FOLDER)).is_ok_and(|mut jobs| jobs.next().is_some())
}
