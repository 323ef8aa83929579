//! Notices that a live job's folder has been renamed, emptied or deleted, and makes it again.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_checkpoint::JobIdentity;
use coord_os::files::Durability;

use crate::{JOB_FILE, JobFolder};

/// Lets `rm -r` finish, and a launch that follows it in the same command have the name.
const GRACE: Duration = Duration::from_secs(2);

pub enum Change {
    Moved(PathBuf),
    /// The folder and the files that say what job it holds are there again.
    Restored(PathBuf),
}

impl std::fmt::Display for Change {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Moved(path) => write!(formatter, "the job's folder is now {}", path.display()),
            Self::Restored(path) => write!(
                formatter,
                "the job's folder or some of its files were deleted, so it is made again as {}",
                path.display()
            ),
        }
    }
}

pub struct Upkeep {
    path: PathBuf,
    damaged_since: Option<Instant>,
}

impl Upkeep {
    pub fn new(folder: &JobFolder) -> Self {
        Self { path: folder.full_path(), damaged_since: None }
    }

    /// To be called every so often. A job that `is_ending` waits for nothing.
    pub fn look(
        &mut self,
        folder: &JobFolder,
        lacks_logs: bool,
        is_ending: bool,
    ) -> Result<Option<Change>> {
        if !lacks_logs && folder.is_whole() {
            self.damaged_since = None;
            let before = std::mem::replace(&mut self.path, folder.full_path());
            return Ok((before != self.path).then(|| Change::Moved(self.path.clone())));
        }
        if self.damaged_since.get_or_insert_with(Instant::now).elapsed() < GRACE && !is_ending {
            return Ok(None);
        }
        self.damaged_since = None;
        folder.restore()?;
        self.path = folder.full_path();
        Ok(Some(Change::Restored(self.path.clone())))
    }
}

impl JobFolder {
    /// It changes also when the working folder moves with the job's.
    pub(crate) fn full_path(&self) -> PathBuf {
        coord_os::files::full_path(&self.path()).unwrap_or_else(|_| self.path())
    }

    fn is_whole(&self) -> bool {
        let path = self.path();
        let kept = self.kept.lock().unwrap();
        self.scratch().is_dir() && (!kept.contains_key(JOB_FILE) || path.join(JOB_FILE).exists())
    }

    fn restore(&self) -> Result<()> {
        let kept = self.kept.lock().unwrap().clone();
        let ours = kept.get(JOB_FILE).and_then(|bytes| serde_json::from_slice(bytes).ok());
        let is_free = |found: &Path, is_the_same: bool| match found.join(JOB_FILE).exists() {
            true => is_the_same && ours.is_some() && JobIdentity::of_folder(found) == ours,
            false => is_the_same || !fs::read_dir(found).is_ok_and(|mut it| it.next().is_some()),
        };
        self.location.reclaim(is_free)?;
        self.written_status.lock().unwrap().take();
        for (name, contents) in kept.iter().filter(|(name, _)| !self.path().join(name).exists()) {
            self.replace_file(name, contents, Durability::Synced)?;
        }
        Ok(())
    }
}
