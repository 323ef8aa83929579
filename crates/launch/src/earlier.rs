//! What the earlier launches of a job have left in its folder.

use std::path::PathBuf;

use anyhow::Result;
use coord_config::Stored;
use coord_data::JobFiles;
use coord_folder::{EVALUATIONS_FILE, FirstWeights, JobFolder, SETTINGS_FILE};
use coord_job::DataSpec;

pub struct Earlier {
    pub settings: Stored,
    pub data: DataSpec,
    pub files: JobFiles,
    pub first_weights: Option<FirstWeights>,
    /// The newest one.
    pub checkpoint: Option<PathBuf>,
    pub has_evaluated: bool,
}

impl Earlier {
    /// `None` if no job has trained in the folder.
    pub fn read(folder: &JobFolder) -> Result<Option<Self>> {
        let Some(recipe) = folder.recipe()? else { return Ok(None) };
        let evaluations = folder.path().join(EVALUATIONS_FILE).metadata();
        Ok(Some(Self {
            settings: Stored::read(&folder.path().join(SETTINGS_FILE), &recipe)?,
            files: JobFiles::read(folder, &recipe.data),
            data: recipe.data,
            first_weights: folder.first_weights()?,
            checkpoint: folder.location().newest_checkpoint()?,
            has_evaluated: evaluations.is_ok_and(|log| log.len() > 0),
        }))
    }
}
