//! The state folder: a lock, the block cache, and the attached job's files.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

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
        let root = root.canonicalize().with_context(unusable)?;
        let lock = File::create(root.join("worker.lock")).with_context(unusable)?;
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

    /// The ranks' working folder. It lasts as long as one attachment.
    pub fn job(&self) -> PathBuf {
        self.root.join("attached-job")
    }
}
