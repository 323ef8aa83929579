//! What the earlier launches of a job have left in its folder, or in that of the job that it forks.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_config::Stored;
use coord_data::JobFiles;
use coord_folder::status::last_step_in;
use coord_folder::{
    EVALUATIONS_FILE, FirstWeights, JobFolder, METRICS_FILE, SETTINGS_FILE, Tail, first_weights_in,
};
use coord_job::{Recipe, StepMetrics};

pub struct Earlier {
    pub folder: PathBuf,
    pub settings: Stored,
    pub recipe: Recipe,
    /// By source.
    pub files: Vec<JobFiles>,
    pub first_weights: Option<FirstWeights>,
    /// The newest one, or the one that is being forked.
    pub checkpoint: Option<PathBuf>,
    pub has_evaluated: bool,
}

fn settings_in(folder: &Path, recipe: &Recipe) -> Result<Stored> {
    Stored::read(&folder.join(SETTINGS_FILE), recipe, last_step_in(folder))
}

impl Earlier {
    /// `None` if no job has trained in the folder.
    pub fn read(folder: &JobFolder) -> Result<Option<Self>> {
        let Some(recipe) = folder.recipe()? else { return Ok(None) };
        let checkpoint = folder.location().newest_checkpoint()?;
        Self::in_folder(&folder.path(), recipe, checkpoint, &folder.scratch(), false).map(Some)
    }

    /// Its settings alone, with no look at its checkpoints or its input.
    pub fn settings_of(folder: &JobFolder) -> Result<Option<Stored>> {
        folder.recipe()?.map(|recipe| settings_in(&folder.path(), &recipe)).transpose()
    }

    pub fn in_folder(
        folder: &Path,
        recipe: Recipe,
        checkpoint: Option<PathBuf>,
        scratch: &Path,
        is_parent: bool,
    ) -> Result<Self> {
        let evaluations = folder.join(EVALUATIONS_FILE).metadata();
        let mut settings = settings_in(folder, &recipe)?;
        settings.is_parent = is_parent;
        Ok(Self {
            folder: folder.into(),
            settings,
            files: JobFiles::read(folder, &recipe, scratch, is_parent),
            recipe,
            first_weights: first_weights_in(folder)?,
            checkpoint,
            has_evaluated: evaluations.is_ok_and(|log| log.len() > 0),
        })
    }

    /// The checkpoint that the job is now being forked from.
    pub fn fork_from(&self) -> Option<&Path> {
        self.checkpoint.as_deref().filter(|_| self.settings.is_parent)
    }

    /// The step of a checkpoint from before they kept their learning rate, and that rate.
    pub fn resumed_rate(&self) -> Option<(u64, f64)> {
        let checkpoint = self.checkpoint.as_ref()?;
        if coord_checkpoint::counters(checkpoint).ok()?.is_some_and(|it| it.learning_rate.is_some())
        {
            return None;
        }
        let step = coord_checkpoint::progress(checkpoint).ok()?.step;
        let mut rate = None;
        let read = Tail::new(self.folder.join(METRICS_FILE)).read(u64::MAX, |line| {
            let line =
                serde_json::from_slice::<StepMetrics>(line).ok().filter(|it| it.step == step);
            rate = line.map(|line| line.learning_rate).or(rate);
        });
        Some((step, read.ok().and(rate)?))
    }
}
