//! Checkpoints in the job's folder. Each is put together in the scratch folder, synced and renamed
//! into place, so a folder that can be seen is whole.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{FILES, MODEL_FILES, NewerFormat};
use coord_job::{Stamp, checkpoint_folder};

use crate::cluster::RemoteFiles;
use crate::folder::{JobFolder, SCRATCH_FOLDER, sync};

pub const FINAL_FOLDER: &str = "final";

#[derive(Clone)]
pub struct Checkpoints {
    folder: PathBuf,
    scratch: PathBuf,
    /// Names and contents of files to put beside every model, such as its vocabulary.
    companions: Arc<[(String, Vec<u8>)]>,
    /// `None` keeps them all.
    kept: Option<usize>,
    /// Steps that were passed over, which do not count among those kept.
    damaged: Arc<Mutex<BTreeSet<u64>>>,
}

impl Checkpoints {
    pub fn new(
        folder: &JobFolder,
        companions: Vec<(String, Vec<u8>)>,
        kept: Option<usize>,
    ) -> Self {
        Self {
            folder: folder.path().into(),
            scratch: folder.scratch(),
            companions: companions.into(),
            kept,
            damaged: Arc::default(),
        }
    }

    pub fn path(&self, step: u64) -> PathBuf {
        self.folder.join(checkpoint_folder(step))
    }

    /// The step of the newest checkpoint that passes its checksums.
    pub fn newest_whole(&self) -> Result<Option<u64>> {
        for step in steps_in(&self.folder)?.into_iter().rev() {
            let path = self.path(step);
            match coord_checkpoint::verify(&path) {
                Ok(stored) if stored == step => return Ok(Some(step)),
                Ok(stored) => {
                    tracing::warn!("passing over {}, which holds step {stored}", path.display())
                }
                Err(error) if error.is::<NewerFormat>() => return Err(error),
                Err(error) => {
                    tracing::warn!("passing over {}, which is damaged: {error:#}", path.display())
                }
            }
            self.damaged.lock().unwrap().insert(step);
        }
        Ok(None)
    }

    /// For a job that is to start from nothing.
    pub fn check_untrained(&self) -> Result<()> {
        ensure!(
            steps_in(&self.folder)?.is_empty() && !self.folder.join(FINAL_FOLDER).exists(),
            "{0} has been trained in, but holds no whole checkpoint, so starting again would overwrite its \
             results. Restore a checkpoint, or choose another --output_dir, where --init_checkpoint \
             {0}/{FINAL_FOLDER} can start from a finished model",
            self.folder.display()
        );
        Ok(())
    }

    /// Fetches a checkpoint from a worker. `metrics` is synced first, so that no resumed job lacks
    /// the lines of steps that it will not run again.
    pub async fn collect(
        self,
        mut remote: RemoteFiles,
        stamp: Stamp,
        metrics: PathBuf,
    ) -> Result<()> {
        let draft = self.draft(&checkpoint_folder(stamp.step))?;
        for file in FILES {
            remote.get(&stamp.folder(), file, &draft.0).await?;
        }
        tokio::task::spawn_blocking(move || {
            Self::check(&draft, stamp.step)?;
            if metrics.exists() {
                sync(&metrics)?;
            }
            self.adopt(&draft, stamp.step)?;
            self.prune(stamp.step);
            Ok(())
        })
        .await?
    }

    pub fn check(draft: &Draft, step: u64) -> Result<()> {
        let stored = coord_checkpoint::verify(&draft.0)?;
        ensure!(stored == step, "it holds step {stored}");
        Ok(())
    }

    /// Puts a checkpoint that has been checked in its place.
    pub fn adopt(&self, draft: &Draft, step: u64) -> Result<()> {
        self.publish(draft, &checkpoint_folder(step), &self.aside(step)).map(drop)
    }

    /// Moves the checkpoints after `step` out of the way.
    pub fn pass_over_after(&self, step: Option<u64>) -> Result<()> {
        for later in steps_in(&self.folder)?.into_iter().filter(|&later| Some(later) > step) {
            let _ = fs::remove_dir_all(self.aside(later));
            fs::rename(self.path(later), self.aside(later))?;
        }
        Ok(())
    }

    /// A checkpoint that was passed over may still be of use to someone.
    fn aside(&self, step: u64) -> PathBuf {
        self.folder.join(format!("passed-over-{}", checkpoint_folder(step)))
    }

    /// Removes the oldest checkpoints, now that `newest` is whole. Damaged ones stay.
    fn prune(&self, newest: u64) {
        let mut damaged = self.damaged.lock().unwrap();
        damaged.remove(&newest);
        let is_whole = |step: &u64| *step <= newest && !damaged.contains(step);
        let steps = steps_in(&self.folder).unwrap_or_default().into_iter().rev().filter(is_whole);
        for step in steps.skip(self.kept.unwrap_or(usize::MAX)) {
            remove_unseen(&self.folder, step);
        }
    }

    /// Copies the model of a checkpoint to `final/`.
    pub fn export_final(&self, step: u64) -> Result<PathBuf> {
        let draft = self.draft(FINAL_FOLDER)?;
        for name in MODEL_FILES {
            let (from, to) = (self.path(step).join(name), draft.0.join(name));
            fs::copy(&from, &to)
                .and_then(|_| sync(&to))
                .with_context(|| format!("cannot copy {}", from.display()))?;
        }
        let replaced = Draft(self.scratch.join("replaced"));
        self.publish(&draft, FINAL_FOLDER, &replaced.0)
    }

    pub fn draft(&self, name: &str) -> Result<Draft> {
        let path = self.scratch.join(name);
        fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Draft(path))
    }

    /// Whatever has the name already is moved to `aside`.
    fn publish(&self, draft: &Draft, name: &str, aside: &Path) -> Result<PathBuf> {
        let path = self.folder.join(name);
        let publish = |draft: &Path| {
            for (name, contents) in self.companions.iter() {
                fs::write(draft.join(name), contents)?;
                sync(&draft.join(name))?;
            }
            sync(draft)?;
            if path.symlink_metadata().is_ok() {
                let _ = fs::remove_dir_all(aside);
                fs::rename(&path, aside)?;
            }
            fs::rename(draft, &path)?;
            sync(&self.folder)
        };
        publish(&draft.0).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

pub fn step_of(name: &str) -> Option<u64> {
    name.rsplit_once('-')?.1.parse().ok().filter(|&step| checkpoint_folder(step) == name)
}

/// Of the checkpoints in a job's folder, oldest first.
pub fn steps_in(folder: &Path) -> Result<Vec<u64>> {
    let entries = fs::read_dir(folder)?.flatten();
    let mut steps: Vec<_> = entries.filter_map(|it| step_of(it.file_name().to_str()?)).collect();
    steps.sort_unstable();
    Ok(steps)
}

/// Moves a checkpoint out of sight first, so that no part of one is ever seen.
pub fn remove_unseen(folder: &Path, step: u64) {
    let removed = Draft(folder.join(SCRATCH_FOLDER).join(format!("pruned-{step}")));
    let _ = fs::rename(folder.join(checkpoint_folder(step)), &removed.0);
}

/// A folder that is removed unless it has been renamed, so that a full disk gets its space back.
pub struct Draft(PathBuf);

impl Draft {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
