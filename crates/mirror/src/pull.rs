//! From the bucket to the folder, before a launch looks at it.

use std::fs;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{INDEX_FILE, JobIdentity, NewerFormat, WEIGHTS_FILE};
use coord_folder::checkpoints::{Checkpoints, FINAL_FOLDER, foreign};
use coord_folder::{JOB_FILE, JobFolder, recipe_in};
use coord_job::checkpoint_folder;
use coord_os::files::rename;
use coord_store::Object;

use crate::Place;
use crate::contents::{Contents, LOGS, SETTINGS};

impl Place {
    pub fn pull(&self, contents: &Contents, folder: &JobFolder) -> Result<()> {
        let is_new = folder.recipe()?.is_none();
        self.check_is_same_job(contents, folder)?;
        let mut step = Checkpoints::new(folder, vec![])?.newest_whole()?;
        let mut newer = contents.whole_steps();
        newer.retain(|&theirs| Some(theirs) > step);
        if is_new || !newer.is_empty() {
            self.pull_files(contents.records(), folder)?;
        }
        let checkpoints = Checkpoints::new(folder, vec![])?;
        for theirs in newer.into_iter().rev() {
            if self.pull_checkpoint(contents, &checkpoints, theirs)? {
                // It is older than the bucket's, and must not replace that.
                let _ = fs::remove_dir_all(self.folder.join(FINAL_FOLDER));
                step = Some(theirs);
                break;
            }
        }
        ensure!(
            step.is_some() || !has_model(contents),
            "{} has been trained in, but holds no whole checkpoint, so starting again would overwrite its results. Restore a checkpoint, or choose another --output_dir",
            self.url
        );
        // With no sound one at all, the damaged ones stay to be refused.
        if step.is_some() { checkpoints.pass_over_after(step) } else { Ok(()) }
    }

    pub fn pull_settings(&self, contents: &Contents, folder: &JobFolder) -> Result<()> {
        self.check_is_same_job(contents, folder)?;
        let is_new = folder.recipe()?.is_none();
        self.pull_files(
            contents.records().filter(|(name, _)| is_new && SETTINGS.contains(name)),
            folder,
        )
    }

    fn check_is_same_job(&self, contents: &Contents, folder: &JobFolder) -> Result<()> {
        let url = &self.url;
        let path = self.folder.display();
        let is_new = folder.recipe()?.is_none();
        if let Some(job) = contents.get(JOB_FILE) {
            ensure!(
                is_new || self.is_same_job(job, folder)?,
                "{url} holds a different job than its working folder on this machine. Remove {path}, or choose another --output_dir"
            );
            return Ok(());
        }
        ensure!(
            !has_model(contents) && LOGS.iter().all(|name| contents.get(name).is_none()),
            "{url} holds a different job: it has results but no {JOB_FILE}. Choose another --output_dir"
        );
        if !is_new {
            tracing::warn!(
                "{url} holds no job, so the one in {path} goes on. To start afresh, remove that"
            );
        }
        Ok(())
    }

    /// Two jobs may share a recipe. One of an earlier release has no id.
    fn is_same_job(&self, job: &Object, folder: &JobFolder) -> Result<bool> {
        self.bucket.download(job, &folder.scratch().join(JOB_FILE))?;
        let theirs = recipe_in(&folder.scratch()).with_context(|| format!("in {}", self.url))?;
        let ids =
            JobIdentity::of_folder(&folder.scratch()).zip(JobIdentity::of_folder(&self.folder));
        Ok(theirs == folder.recipe()? && ids.is_none_or(|(theirs, own)| theirs.id == own.id))
    }

    fn pull_files<'a>(
        &self,
        files: impl Iterator<Item = (&'a str, &'a Object)>,
        folder: &JobFolder,
    ) -> Result<()> {
        let draft = folder.scratch().join("download");
        for (name, object) in files {
            let path = self.folder.join(name);
            self.bucket.download(object, &draft)?;
            fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| rename(&draft, &path))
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
        if into.identity().is_foreign(&draft.path()) {
            return Err(foreign(&format!("{}/{name}", self.url)));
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

fn has_model(contents: &Contents) -> bool {
    let is_exported = |name| contents.get(&format!("{FINAL_FOLDER}/{name}")).is_some();
    !contents.whole_steps().is_empty() || [WEIGHTS_FILE, INDEX_FILE].into_iter().any(is_exported)
}
