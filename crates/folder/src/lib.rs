//! A job's output folder: who holds it, its files and checkpoints, and what the job says in it.

pub mod checkpoints;
mod cluster_record;
mod console;
pub mod export;
mod fork;
mod identity;
mod interruptions;
mod json_log;
mod live_page;
mod location;
mod pace;
mod presence;
pub mod retention;
mod settings;
pub mod status;
mod tail;
pub mod text_log;
mod upkeep;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use coord_os::files::{self, Durability};
use serde::de::DeserializeOwned;

pub use cluster_record::{Address, ClusterRecord, RECORD_FILE};
pub use console::{Console, Level};
pub use coord_checkpoint::{JOB_FILE, STATUS_FILE};
pub use fork::{ForkDraft, tokens_up_to};
pub use identity::{DifferentJob, FirstWeights, first_weights_in, recipe_in};
pub use interruptions::{Interruption, Interruptions};
pub use json_log::JsonLog;
pub use live_page::PageAddress;
pub use location::Location;
pub use retention::Retention;
pub use settings::{INPUTS_FILE, SETTINGS_FILE, settings_in};
pub use tail::Tail;
pub use upkeep::{Change, Upkeep};

pub const METRICS_FILE: &str = "metrics.jsonl";
pub const EVALUATIONS_FILE: &str = "evaluations.jsonl";
pub const EVENTS_FILE: &str = "events.jsonl";
/// Those of `coord run`, whose program may write files of any other name into the folder.
pub const RUN_EVENTS_FILE: &str = "logs/events.jsonl";
pub const RESULTS_FILE: &str = "eval_results.txt";
/// The state folder of a worker that the job has started for itself. Slurm's nodes after the first
/// add their place in the allocation, so that a checkpoint left there is found again on other nodes.
pub const WORKER_FOLDER: &str = ".coord-worker";
const LOCK_FILE: &str = ".coord-lock";
pub const STOP_FILE: &str = ".coord-stop";
/// Whatever is not yet whole lives here, on the same file system as its final place.
const SCRATCH_FOLDER: &str = ".coord-scratch";

/// An output folder that no other coordinator is using.
pub struct JobFolder {
    location: Location,
    was_created: bool,
    page: Option<live_page::LivePage>,
    /// The files that say what job this is, to be written again if they are deleted.
    kept: Mutex<BTreeMap<&'static str, Vec<u8>>>,
    /// As this launch last wrote it.
    written_status: Mutex<Option<status::Status>>,
}

impl JobFolder {
    pub fn claim(path: &Path) -> Result<Self> {
        let was_created = !path.exists();
        Ok(Self {
            location: Location::claim(path)?,
            was_created,
            page: None,
            kept: Mutex::default(),
            written_status: Mutex::default(),
        })
    }

    /// Where the folder is now. To keep it for later, keep its [`location`](Self::location).
    pub fn path(&self) -> PathBuf {
        self.location.path()
    }

    pub fn location(&self) -> Location {
        self.location.clone()
    }

    /// A folder that is emptied when the job starts and removed when it ends.
    pub fn scratch(&self) -> PathBuf {
        self.location.scratch()
    }

    /// Replaces a file that must come back if it is deleted.
    fn keep_file(&self, name: &'static str, contents: Vec<u8>) -> Result<()> {
        self.kept.lock().unwrap().insert(name, contents.clone());
        self.replace_file(name, &contents, Durability::Synced)
    }

    /// Readers see the old contents or the new, never a part.
    pub fn replace_file(&self, name: &str, contents: &[u8], durability: Durability) -> Result<()> {
        let path = self.path().join(name);
        files::replace_through(&self.scratch().join(name), &path, contents, durability)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(())
    }
}

impl Drop for JobFolder {
    fn drop(&mut self) {
        self.close_page();
        // A launch that was refused leaves no folder of its own making.
        self.location.release(self.was_created);
    }
}

/// Whether `path` is still the name of an open file.
fn leads_to(path: &Path, file: &File) -> bool {
    files::leads_to(path, file).unwrap_or(false)
}

#[derive(Debug, thiserror::Error)]
#[error("{} is damaged, or was not written by coord", .0.display())]
struct Damaged(PathBuf);

/// Says what to do about a file that is [`Damaged`].
fn with_remedy(error: anyhow::Error, remedy: &str) -> anyhow::Error {
    if error.is::<Damaged>() { anyhow::anyhow!("{error:#}. {remedy}") } else { error }
}

/// `None` if there is no such file.
fn read_versioned<T: DeserializeOwned>(path: &Path, newest_version: u32) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let foreign = || Damaged(path.into());
    let value: serde_json::Value = serde_json::from_slice(&bytes).with_context(foreign)?;
    let version = value["format_version"].as_u64().with_context(foreign)?;
    ensure!(
        version <= newest_version.into(),
        "{} has format version {version}, from a newer release. Upgrade coord",
        path.display()
    );
    serde_json::from_value(value).with_context(foreign)
}
