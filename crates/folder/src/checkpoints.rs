//! Checkpoints in the job's folder. Each is put together in the scratch folder, synced and renamed
//! into place, so a folder that can be seen is whole.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use coord_checkpoint::{JobIdentity, NewerFormat};
use coord_job::checkpoint_folder;
use coord_os::files::{cannot_write, entries, rename, sync};

use crate::{JobFolder, Location, METRICS_FILE, SCRATCH_FOLDER};

pub const FINAL_FOLDER: &str = "final";
const PASSED_OVER: &str = "passed-over-";

#[derive(Clone)]
pub struct Checkpoints {
    folder: Location,
    identity: JobIdentity,
    /// Names and contents of files to put beside every model, such as its vocabulary.
    companions: Arc<[(String, Vec<u8>)]>,
    /// Steps that were passed over, which do not count among those kept.
    damaged: Arc<Mutex<BTreeSet<u64>>>,
}

impl Checkpoints {
    pub fn new(folder: &JobFolder, companions: Vec<(String, Vec<u8>)>) -> Result<Self> {
        Ok(Self {
            folder: folder.location(),
            identity: folder.identity()?,
            companions: companions.into(),
            damaged: Arc::default(),
        })
    }

    pub fn identity(&self) -> &JobIdentity {
        &self.identity
    }

    pub fn path(&self, step: u64) -> PathBuf {
        self.folder.path().join(checkpoint_folder(step))
    }

    /// Oldest first. Those of other jobs are never resumed, counted or removed.
    fn own_steps(&self) -> Result<Vec<u64>> {
        let mut steps = steps_in(&self.folder.path())?;
        steps.retain(|&step| !self.identity.is_foreign(&self.path(step)));
        Ok(steps)
    }

    /// Whoever put another job's checkpoint at the head of this one's meant to resume from it.
    pub fn check_none_is_foreign(&self) -> Result<()> {
        let newest = steps_in(&self.folder.path())?.pop().map(|step| self.path(step));
        let newest = newest.filter(|path| self.identity.is_foreign(path));
        newest.map_or(Ok(()), |path| Err(foreign(&path.display().to_string())))
    }

    /// The step of the newest checkpoint that passes its checksums.
    pub fn newest_whole(&self) -> Result<Option<u64>> {
        for step in self.own_steps()?.into_iter().rev() {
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

    /// Whether it is the job's own and has all its files, which are not read.
    pub fn is_present(&self, step: u64) -> bool {
        let path = self.path(step);
        coord_checkpoint::files(&path).is_ok_and(|files| files.iter().all(|file| file.exists()))
            && !self.identity.is_foreign(&path)
    }

    pub fn newest_present(&self) -> Option<u64> {
        let damaged = self.damaged.lock().unwrap().clone();
        let steps = steps_in(&self.folder.path()).unwrap_or_default();
        steps.into_iter().rfind(|step| !damaged.contains(step) && self.is_present(*step))
    }

    /// For a job that is to start from nothing.
    pub fn check_untrained(&self) -> Result<()> {
        let folder = self.folder.path();
        ensure!(
            steps_in(&folder)?.is_empty() && !folder.join(FINAL_FOLDER).exists(),
            "{0} has been trained in, but holds no whole checkpoint, so starting again would overwrite its \
             results. Restore a checkpoint, or choose another --output_dir, where --init_checkpoint \
             {0}/{FINAL_FOLDER} can start from a finished model",
            folder.display()
        );
        Ok(())
    }

    /// Checks the files that came from a worker, adds the job's own, and puts them in their place.
    pub fn commit(&self, draft: &Draft, step: u64) -> Result<()> {
        Self::check(draft, step)?;
        coord_checkpoint::seal(&draft.path(), &self.identity.id, &self.companions)?;
        // No resumed job may lack the lines of steps that it will not run again.
        let metrics = self.folder.path().join(METRICS_FILE);
        if metrics.exists() {
            sync(&metrics)?;
        }
        self.adopt(draft, step)?;
        self.damaged.lock().unwrap().remove(&step);
        Ok(())
    }

    pub fn check(draft: &Draft, step: u64) -> Result<()> {
        let stored = coord_checkpoint::verify(&draft.path())?;
        ensure!(stored == step, "it holds step {stored}");
        Ok(())
    }

    /// Puts a checkpoint that has been checked in its place. One that is there is passed over.
    pub fn adopt(&self, draft: &Draft, step: u64) -> Result<()> {
        let publish = || {
            draft.sync()?;
            let path = self.path(step);
            if path.symlink_metadata().is_ok() {
                rename(&path, self.passed_over_path(step))?;
            }
            rename(draft.path(), &path)?;
            sync(&self.folder.path())
        };
        publish().with_context(|| cannot_write(&self.path(step)))
    }

    /// Moves the checkpoints after `step` out of the way.
    pub fn pass_over_after(&self, step: Option<u64>) -> Result<()> {
        for later in steps_in(&self.folder.path())?.into_iter().filter(|&it| Some(it) > step) {
            rename(self.path(later), self.passed_over_path(later))?;
        }
        Ok(())
    }

    /// A free name. A checkpoint that was passed over may still be of use to someone.
    fn passed_over_path(&self, step: u64) -> PathBuf {
        let first = self.folder.path().join(format!("{PASSED_OVER}{}", checkpoint_folder(step)));
        let later = (2..).map(|number: u64| first.with_added_extension(number.to_string()));
        let mut names = [first.clone()].into_iter().chain(later);
        names.find(|path| path.symlink_metadata().is_err()).expect("the numbers do not end")
    }

    pub fn folder(&self) -> PathBuf {
        self.folder.path()
    }

    /// The job's own up to `newest`, oldest first, less those that were found damaged.
    pub fn whole_steps(&self, newest: Option<u64>) -> Vec<u64> {
        let damaged = self.damaged.lock().unwrap().clone();
        let mut steps = self.own_steps().unwrap_or_default();
        steps.retain(|step| Some(*step) <= newest && !damaged.contains(step));
        steps
    }

    /// The names of those that were passed over and are sure to be this job's.
    pub(crate) fn own_passed_over(&self) -> Vec<String> {
        let is_own = |path: &Path| {
            coord_checkpoint::progress(path).is_ok() && !self.identity.is_foreign(path)
        };
        let names =
            entries(&self.folder()).filter_map(|entry| entry.file_name().into_string().ok());
        names
            .filter(|name| name.starts_with(PASSED_OVER) && is_own(&self.folder().join(name)))
            .collect()
    }

    pub(crate) fn companions(&self) -> &[(String, Vec<u8>)] {
        &self.companions
    }

    pub fn draft(&self, name: &str) -> Result<Draft> {
        let draft = Draft { folder: self.folder.clone(), name: name.into() };
        let path = draft.path();
        fs::create_dir(&path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(draft)
    }
}

pub fn foreign(checkpoint: &str) -> anyhow::Error {
    anyhow!(
        "{checkpoint} was saved by another job. Move it out of the folder to resume this one, or start from its weights with --init_checkpoint {checkpoint} and another --output_dir"
    )
}

pub fn step_of(name: &str) -> Option<u64> {
    name.rsplit_once('-')?.1.parse().ok().filter(|&step| checkpoint_folder(step) == name)
}

impl Location {
    /// Whether or not it is whole.
    pub fn newest_checkpoint(&self) -> Result<Option<PathBuf>> {
        let folder = self.path();
        Ok(steps_in(&folder)?.pop().map(|step| folder.join(checkpoint_folder(step))))
    }
}

/// Of the checkpoints in a job's folder, oldest first.
pub fn steps_in(folder: &Path) -> Result<Vec<u64>> {
    let entries = fs::read_dir(folder)?.flatten();
    let mut steps: Vec<_> = entries.filter_map(|it| step_of(it.file_name().to_str()?)).collect();
    steps.sort_unstable();
    Ok(steps)
}

pub fn remove_unseen(folder: &Path, step: u64) {
    remove_named(folder, &checkpoint_folder(step));
}

/// Moves a checkpoint out of sight first, so that no part of one is ever seen. Returns whether it went.
pub(crate) fn remove_named(folder: &Path, name: &str) -> bool {
    let removed = folder.join(SCRATCH_FOLDER).join(format!("pruned-{name}"));
    let has_gone = fs::rename(folder.join(name), &removed).is_ok();
    let _ = fs::remove_dir_all(removed);
    has_gone
}

/// A folder that is removed unless it has been renamed, so that a full disk gets its space back.
pub struct Draft {
    folder: Location,
    name: String,
}

impl Draft {
    pub fn path(&self) -> PathBuf {
        self.folder.scratch().join(&self.name)
    }

    pub(crate) fn sync(&self) -> std::io::Result<()> {
        fs::read_dir(self.path())?.try_for_each(|file| sync(&file?.path()))?;
        sync(&self.path())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.path());
    }
}
