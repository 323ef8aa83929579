//! The state folder of a worker that sees the launch's files. It lies within the job's folder, where
//! the next launch finds what the ranks have saved. Only the launch makes it, since only the launch
//! knows which folder is the job's after a move or a deletion.

use std::io;
use std::path::{PathBuf, absolute};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_folder::Location;
use coord_os::folder::OpenFolder;

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Longer than a job's folder takes to be made again.
const RETURN_DEADLINE: Duration = Duration::from_secs(10);

pub struct StateInJob {
    job: Location,
    name: String,
    /// What the worker was last told.
    known: Option<(PathBuf, OpenFolder)>,
}

impl StateInJob {
    pub fn new(job: Location, name: String) -> Self {
        Self { job, name, known: None }
    }

    fn path(&self) -> PathBuf {
        self.job.path().join(&self.name)
    }

    /// For a worker that is about to start.
    pub async fn prepare(&mut self) -> Result<PathBuf> {
        let started = Instant::now();
        loop {
            match self.create() {
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && started.elapsed() < RETURN_DEADLINE => {}
                result => {
                    return result
                        .with_context(|| format!("cannot create {}", self.path().display()));
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Its new path, if it has moved or had to be made again.
    pub fn change(&mut self) -> Option<PathBuf> {
        let path = absolute(self.path()).ok()?;
        let is_known = self
            .known
            .as_ref()
            .is_some_and(|(known, folder)| *known == path && folder.path().as_ref() == Some(known));
        if is_known { None } else { self.create().ok() }
    }

    fn create(&mut self) -> io::Result<PathBuf> {
        let path = absolute(self.path())?;
        coord_os::privacy::create_folder(&path)?;
        self.known = Some((path.clone(), OpenFolder::open(&path)?));
        Ok(path)
    }

    /// It outlasts a launch only while it holds what was not collected.
    pub fn remove_unless_needed(&self) {
        let path = self.path();
        if !coord_worker::holds_uncollected(&path) {
            let _ = std::fs::remove_dir_all(path);
        }
    }
}
