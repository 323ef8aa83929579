//! The job's output folder.

mod cluster_record;
mod identity;
mod logs;
pub mod output;
mod settings;
pub mod status;
mod tail;

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_os::files;
use coord_telemetry::http::Server;
use serde::de::DeserializeOwned;

pub(crate) use cluster_record::{ClusterRecord, RECORD_FILE, address};
pub(crate) use files::sync;
pub(crate) use identity::{JOB_FILE, recipe_in};
pub(crate) use logs::Log;
pub use settings::SETTINGS_FILE;
pub(crate) use tail::Tail;

pub(crate) const METRICS_FILE: &str = "metrics.jsonl";
pub(crate) const EVALUATIONS_FILE: &str = "evaluations.jsonl";
pub(crate) const EVENTS_FILE: &str = "events.jsonl";
pub(crate) const RESULTS_FILE: &str = "eval_results.txt";
const LOCK_FILE: &str = ".coord-lock";
pub(crate) const STOP_FILE: &str = ".coord-stop";
/// Whatever is not yet whole lives here, on the same file system as its final place.
pub(crate) const SCRATCH_FOLDER: &str = ".coord-scratch";

/// An output folder that no other coordinator is using.
pub struct JobFolder {
    path: PathBuf,
    was_created: bool,
    /// Tells this launch's status from that of an earlier one.
    launch: String,
    page: Option<Server>,
    _lock: File,
}

impl JobFolder {
    pub fn claim(path: &Path) -> Result<Self> {
        let unusable = || {
            format!(
                "cannot use {} as --output_dir. Name a folder that you may write",
                path.display()
            )
        };
        let was_created = !path.exists();
        fs::create_dir_all(path).with_context(unusable)?;
        let mut lock = files::open_lock(&path.join(LOCK_FILE)).with_context(unusable)?;
        // `coord status` holds the lock for an instant, to see whether anyone else does.
        let mut attempts = 0..20;
        while let Err(error) = files::try_lock(&lock) {
            match error {
                TryLockError::Error(error) => return Err(error).with_context(unusable),
                TryLockError::WouldBlock if attempts.next().is_some() => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                TryLockError::WouldBlock => bail!(
                    "another coordinator is using {0}. End its job with `coord stop {0}`, or choose another --output_dir",
                    path.display()
                ),
            }
        }
        let launch = uuid::Uuid::new_v4().to_string();
        files::truncate(&lock, 0)
            .and_then(|()| lock.write_all(launch.as_bytes()))
            .with_context(unusable)?;
        let folder = Self { path: path.into(), was_created, launch, page: None, _lock: lock };
        folder.clear_leftovers();
        fs::create_dir_all(folder.scratch()).with_context(unusable)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Serves the job's page and metrics for as long as the folder is held.
    pub fn serve_page(&mut self, listen: SocketAddr) -> Result<()> {
        let server = crate::watching::serve(&self.path, listen)
            .with_context(|| format!("cannot serve the job's page on {listen}"))?;
        self.page = Some(server);
        Ok(())
    }

    /// To be called once the job is accepted, so that a refusal stands alone.
    pub(crate) fn announce_page(&self) {
        if let Some(page) = self.page.as_ref().map(Server::url) {
            tracing::info!(page, "watch the job at {page}");
        }
    }

    /// A folder that is emptied when the job starts and removed when it ends.
    pub fn scratch(&self) -> PathBuf {
        self.path.join(SCRATCH_FOLDER)
    }

    /// The file that `coord stop` creates.
    pub(crate) fn stop_request(&self) -> PathBuf {
        self.path.join(STOP_FILE)
    }

    fn clear_leftovers(&self) {
        let _ = fs::remove_dir_all(self.scratch());
        let _ = fs::remove_file(self.stop_request());
    }

    /// Readers see the old contents or the new, never a part.
    pub(crate) fn replace_file(
        &self,
        name: &str,
        contents: &[u8],
        durability: Durability,
    ) -> Result<()> {
        let (draft, path) = (self.scratch().join(name), self.path.join(name));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(contents)?;
            if durability == Durability::Synced {
                file.sync_all()?;
            }
            fs::rename(&draft, &path)?;
            if durability == Durability::Synced { sync(&self.path) } else { Ok(()) }
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Drop for JobFolder {
    fn drop(&mut self) {
        self.clear_leftovers();
        // A launch that was refused leaves no folder of its own making.
        if self.was_created && fs::read_dir(&self.path).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_file(self.path.join(LOCK_FILE));
            let _ = fs::remove_dir(&self.path);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    Synced,
    Cached,
}

/// `None` if there is no such file.
fn read_versioned<T: DeserializeOwned>(path: &Path, newest_version: u32) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let foreign = || format!("{} is damaged, or was not written by coord", path.display());
    let value: serde_json::Value = serde_json::from_slice(&bytes).with_context(foreign)?;
    let version = value["format_version"].as_u64().with_context(foreign)?;
    ensure!(
        version <= newest_version.into(),
        "{} has format version {version}, from a newer release. Upgrade coord",
        path.display()
    );
    serde_json::from_value(value).with_context(foreign)
}
