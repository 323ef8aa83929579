//! `coord.toml`, the settings from which `coord launch` makes this job again.

use std::fs;
use std::path::Path;

use anyhow::Result;
use coord_job::Job;

use crate::JobFolder;

pub const SETTINGS_FILE: &str = "coord.toml";
/// Names the files that the job trains on.
pub const INPUTS_FILE: &str = "input-files.json";
/// Tells our file from one that the user keeps in the folder.
const HEADING: &str = "# Written by coord launch, and again at each launch that trains here.\n";

/// The text of the settings that a launch has saved in `folder`.
pub fn settings_in(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(SETTINGS_FILE)).ok().filter(|text| text.starts_with(HEADING))
}

impl JobFolder {
    /// Refuses a folder that holds another job, and leaves a file of the user's alone.
    pub fn save_settings(&self, job: &Job, settings: &str) -> Result<()> {
        self.check_job(job)?;
        let path = self.path().join(SETTINGS_FILE);
        if fs::read(&path).is_ok_and(|found| !found.starts_with(HEADING.as_bytes())) {
            tracing::warn!("{} is yours, so the job's settings are not saved", path.display());
            return Ok(());
        }
        self.keep_file(SETTINGS_FILE, format!("{HEADING}{settings}").into())
    }

    /// Call it once [`Self::save_settings`] has accepted the job.
    pub fn save_inputs(&self, listing: String) -> Result<()> {
        self.keep_file(INPUTS_FILE, listing.into())
    }
}
