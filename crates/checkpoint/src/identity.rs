//! Tells a job's own checkpoints from those of other jobs.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;

/// In the job's folder, beside its checkpoints.
pub const JOB_FILE: &str = "job.json";
pub const STATUS_FILE: &str = "status.json";

/// From the contents of a [`STATUS_FILE`]. `None` unless the job has diverged.
pub fn last_sound_step(status: &[u8]) -> Option<u64> {
    let status: serde_json::Value = serde_json::from_slice(status).ok()?;
    status["diverged"]["last_sound_step"].as_u64()
}

/// Part of [`JOB_FILE`]. A copy of a job's folder has the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobIdentity {
    pub id: String,
    /// How far the job came before checkpoints named their job. Those that name none count as its
    /// own up to this step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anonymous_up_to: Option<u64>,
}

impl JobIdentity {
    /// `None` unless the folder has a readable [`JOB_FILE`] with an id.
    pub fn of_folder(job: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(job.join(JOB_FILE)).ok()?).ok()
    }

    /// Whether the manifest in `dir` shows that the checkpoint is another job's.
    pub fn is_foreign(&self, dir: &Path) -> bool {
        Manifest::read(dir).is_ok_and(|manifest| match manifest.job {
            Some(id) => id != self.id,
            None => Some(manifest.progress.step) > self.anonymous_up_to,
        })
    }
}
