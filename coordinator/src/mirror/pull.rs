//! From the bucket to the folder, before a launch looks at it.

use std::fs;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{NewerFormat, WEIGHTS_FILE};
use coord_job::checkpoint_folder;
use coord_store::Object;

use super::Place;
use super::contents::{Contents, LOGS};
use crate::checkpoints::{Checkpoints, FINAL_FOLDER};
use crate::folder::{JOB_FILE, JobFolder, recipe_in};

impl Place {
    pub(super) fn pull(&self, folder: &JobFolder, with_checkpoint: bool) -> Result<()> {
        let (contents, url) = (Contents::list(self)?, &self.url);
        let steps = contents.whole_steps();
        let has_model =
            !steps.is_empty() || contents.get(&format!("{FINAL_FOLDER}/{WEIGHTS_FILE}")).is_some();
        let Some(job) = contents.get(JOB_FILE) else {
            ensure!(
                !has_model && LOGS.iter().all(|name| contents.get(name).is_none()),
                "{url} holds a different job: it has results but no {JOB_FILE}. Choose another --output_dir"
            );
            return Ok(());
        };
        let is_new = folder.recipe()?.is_none();
        ensure!(
            is_new || self.has_same_recipe(job, folder)?,
            "{url} holds a different job than its working folder on this machine. Remove {}, or choose another --output_dir",
            self.folder.display()
        );
        if !with_checkpoint {
            return if is_new {
                self.bucket.download(job, &self.folder.join(JOB_FILE))
            } else {
                Ok(())
            };
        }
        let checkpoints = Checkpoints::new(folder, vec![], None);
        let own_step = checkpoints.newest_whole()?;
        let newer: Vec<_> = steps.into_iter().rev().filter(|&step| Some(step) > own_step).collect();
        if is_new || !newer.is_empty() {
            self.pull_records(&contents, folder)?;
        }
        for step in newer {
            if self.pull_checkpoint(&contents, &checkpoints, step)? {
                return Ok(());
            }
        }
        ensure!(
            own_step.is_some() || !has_model,
            "{url} has been trained in, but holds no whole checkpoint, so starting again would overwrite its results. Restore a checkpoint, or choose another --output_dir"
        );
        Ok(())
    }

    fn has_same_recipe(&self, job: &Object, folder: &JobFolder) -> Result<bool> {
        self.bucket.download(job, &folder.scratch().join(JOB_FILE))?;
        let theirs = recipe_in(&folder.scratch());
        Ok(theirs.with_context(|| format!("in {}", self.url))? == folder.recipe()?)
    }

    fn pull_records(&self, contents: &Contents, folder: &JobFolder) -> Result<()> {
        let draft = folder.scratch().join("download");
        for (name, object) in contents.records() {
            let path = self.folder.join(name);
            self.bucket.download(object, &draft)?;
            fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// False if it is damaged.
    fn pull_checkpoint(&self, contents: &Contents, into: &Checkpoints, step: u64) -> Result<bool> {
        let name = checkpoint_folder(step);
        tracing::info!("downloading {}/{name}", self.url);
        let draft = into.draft(&name)?;
        for (file, object) in contents.in_folder(&name) {
            self.bucket.download(object, &draft.path().join(file))?;
        }
        match Checkpoints::check(&draft, step) {
            Ok(()) => into.adopt(&draft, step).map(|()| true),
            Err(error) if error.is::<NewerFormat>() => Err(error),
            Err(error) => {
                tracing::warn!("passing over {}/{name}, which is damaged: {error:#}", self.url);
                Ok(false)
            }
        }
    }
}
