//! The job's folder on the worker. It may be renamed or removed at any time, so the rank asks the
//! worker for it before each use.

use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use coord_proto::wire::from_rank::Message;
use coord_proto::wire::{Folder, FolderWanted};

use crate::reporter::Reporter;

/// For a launch to make its folder again, if the worker's state was within it.
const PATIENCE: Duration = Duration::from_secs(10);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// What the rank was sent is no longer there.
#[derive(Debug, thiserror::Error)]
#[error("the weights that it was sent were removed from its worker's state folder")]
pub struct Removed;

#[derive(Clone)]
pub struct JobFolder {
    reporter: Reporter,
    answers: Arc<Mutex<Receiver<Folder>>>,
}

impl JobFolder {
    pub fn new(reporter: Reporter, answers: Receiver<Folder>) -> Self {
        Self { reporter, answers: Arc::new(Mutex::new(answers)) }
    }

    pub fn path(&self) -> Result<PathBuf> {
        self.with_free_space(FolderWanted::default())
    }

    /// Reads the folder `name` within it, again if that was moved meanwhile, and then removes it.
    pub fn consume(&self, name: &str, mut read: impl FnMut(&Path) -> Result<()>) -> Result<()> {
        let mut path = self.path()?.join(name);
        loop {
            let result = read(&path);
            let before = std::mem::replace(&mut path, self.path()?.join(name));
            if result.is_ok() || path == before {
                let is_gone = std::fs::remove_dir_all(&path).is_err() && !path.exists();
                return result.map_err(|error| if is_gone { anyhow!(Removed) } else { error });
            }
        }
    }

    /// The path, once the worker's cache has made way.
    pub fn with_free_space(&self, wanted: FolderWanted) -> Result<PathBuf> {
        let answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        loop {
            self.reporter.send(Message::FolderWanted(wanted));
            match answers.recv()? {
                Folder { path, error: None } => return Ok(coord_os::files::name_from(&path).into()),
                Folder { error: Some(error), .. } if started.elapsed() > PATIENCE => bail!(error),
                _ => std::thread::sleep(ASK_AGAIN_AFTER),
            }
        }
    }
}
