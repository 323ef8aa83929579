//! The state folder: a lock, the block cache, and the jobs' files. It may be emptied, removed or
//! renamed at any time, so no path within it is kept for longer than one use.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coord_os::folder::OpenFolder;
use coord_os::{files, privacy};

const LOCK_FILE: &str = "worker.lock";
/// Holds a folder for each job. The number is the version of their format.
pub const JOBS_FOLDER: &str = "jobs-1";
const CACHE_FOLDER: &str = "block-cache";
/// `coord_nvidia` keeps links to libraries and compiled kernels here.
const CUDA_FOLDER: &str = "cuda";

pub struct StateFolder(Mutex<Held>);

struct Held {
    folder: OpenFolder,
    /// Where it was last seen.
    root: PathBuf,
    lock: Option<File>,
    /// See [`Settings::state_moves`](crate::Settings::state_moves).
    moves: Option<Receiver<OpenFolder>>,
}

impl StateFolder {
    pub fn claim(root: &Path, moves: Option<Receiver<OpenFolder>>) -> Result<Self> {
        let claim = || {
            match moves {
                Some(_) => privacy::create_folder(root).map(drop)?,
                None => create_with_parents(root)?,
            }
            let root = files::full_path(root)?;
            let mut held = Held { folder: OpenFolder::open(&root)?, root, lock: None, moves };
            held.hold_lock().map(|()| held)
        };
        let held = claim().map_err(|error: io::Error| match error.kind() {
            ErrorKind::WouldBlock => anyhow!(
                "another worker is using {}. Give each worker its own --state-dir",
                root.display()
            ),
            _ => anyhow!(error).context(format!(
                "cannot use {} as --state-dir. Name a folder that this user may write",
                root.display()
            )),
        })?;
        close_to_others(&held.root);
        Ok(Self(Mutex::new(held)))
    }

    /// Where it is now. It exists, and this worker holds its lock.
    pub fn root(&self) -> Result<PathBuf> {
        let mut held = self.0.lock().unwrap();
        held.restore().with_context(|| format!("cannot write in {}", held.root.display()))?;
        Ok(held.root.clone())
    }

    /// The cache's folder, and whether it had to be made.
    pub fn cache(&self) -> Result<(PathBuf, bool)> {
        create_in(&self.root()?, CACHE_FOLDER)
    }

    pub fn jobs(&self) -> Result<PathBuf> {
        Ok(create_in(&self.root()?, JOBS_FOLDER)?.0)
    }

    /// The folder of one job, which is made if need be.
    pub fn job(&self, id: &str) -> Result<PathBuf> {
        Ok(create_in(&self.jobs()?, id)?.0)
    }
}

impl Held {
    fn restore(&mut self) -> io::Result<()> {
        if let Some(moves) = &self.moves {
            moves.try_iter().for_each(|moved| self.folder = moved);
            self.root =
                self.folder.path().ok_or_else(|| io::Error::other("it has been removed"))?;
            return self.hold_lock();
        }
        let restored = match self.folder.path() {
            Some(root) if root == self.root => self.hold_lock(),
            Some(root) => self.move_to(root),
            None => create_with_parents(&self.root).and_then(|()| self.move_to(self.root.clone())),
        };
        restored.or_else(|error| self.move_elsewhere(error))
    }

    fn move_to(&mut self, root: PathBuf) -> io::Result<()> {
        self.folder = OpenFolder::open(&root)?;
        if root != self.root {
            tracing::warn!("the state folder {} is now {}", self.root.display(), root.display());
            self.root = root;
        }
        self.hold_lock()
    }

    /// For a name that was taken meanwhile, or in a parent that is not ours to write, as under systemd.
    fn move_elsewhere(&mut self, error: io::Error) -> io::Result<()> {
        use ErrorKind::{AlreadyExists, PermissionDenied, ReadOnlyFilesystem, WouldBlock};
        if !matches!(
            error.kind(),
            WouldBlock | AlreadyExists | PermissionDenied | ReadOnlyFilesystem
        ) {
            return Err(error);
        }
        let create =
            |parent: &Path| files::temporary(0o700).prefix("coord-worker-").tempdir_in(parent);
        let beside = self.root.parent().and_then(|parent| create(parent).ok());
        let folder = beside.map_or_else(|| create(&std::env::temp_dir()), Ok)?;
        self.move_to(folder.keep())
    }

    /// Fails with `WouldBlock` if another worker has it.
    fn hold_lock(&mut self) -> io::Result<()> {
        let path = self.root.join(LOCK_FILE);
        if self.lock.as_ref().is_some_and(|lock| files::leads_to(&path, lock).unwrap_or(false)) {
            return Ok(());
        }
        let lock = files::open_lock(&path)?;
        // `is_in_use` holds the lock for an instant.
        let mut attempts = 0..5;
        while let Err(error) = files::try_lock(&lock) {
            if attempts.next().is_none() {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        self.lock = Some(lock);
        Ok(())
    }
}

fn create_with_parents(root: &Path) -> io::Result<()> {
    root.parent().map_or(Ok(()), fs::create_dir_all)?;
    privacy::create_folder(root).map(drop)
}

fn create_in(parent: &Path, name: &str) -> Result<(PathBuf, bool)> {
    let path = parent.join(name);
    let is_new = privacy::create_folder(&path)
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok((path, is_new))
}

/// A folder that also holds other things keeps its own mode.
fn close_to_others(root: &Path) {
    let folders = [JOBS_FOLDER, CACHE_FOLDER, CUDA_FOLDER];
    folders.iter().for_each(|name| privacy::close_folder(&root.join(name)));
    let is_ours = |entry: fs::DirEntry| {
        folders.iter().chain([&LOCK_FILE]).any(|name| entry.file_name() == *name)
    };
    if fs::read_dir(root).is_ok_and(|entries| entries.flatten().all(is_ours)) {
        privacy::close_folder(root);
    }
}

/// Whether a worker is running on this state folder.
pub fn is_in_use(root: &Path) -> bool {
    File::open(root.join(LOCK_FILE))
        .is_ok_and(|lock| matches!(files::try_lock_shared(&lock), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_another_worker_has_taken_is_left_to_it() {
        let parent = tempfile::tempdir().unwrap();
        let root = parent.path().canonicalize().unwrap().join("state");
        let first = StateFolder::claim(&root, None).unwrap();
        fs::remove_dir_all(&root).unwrap();
        let second = StateFolder::claim(&root, None).unwrap();
        let moved = first.root().unwrap();
        assert!(moved != root && moved.parent() == root.parent() && is_in_use(&moved));
        assert_eq!(second.root().unwrap(), root);
    }

    #[test]
    fn a_jobs_folder_is_never_made_again_or_taken_for_its_successor() {
        let parent = tempfile::tempdir().unwrap();
        let at = |name: &str| parent.path().canonicalize().unwrap().join(name);
        fs::create_dir(at("job")).unwrap();
        let (launch, moves) = std::sync::mpsc::channel();
        let state = StateFolder::claim(&at("job/state"), Some(moves)).unwrap();
        fs::remove_dir_all(at("job")).unwrap();
        assert!(state.job("id").is_err() && !at("job").exists());
        fs::create_dir_all(at("job/state")).unwrap();
        assert!(state.job("id").is_err() && !at("job/state/worker.lock").exists());
        fs::create_dir_all(at("beside/state")).unwrap();
        launch.send(OpenFolder::open(&at("beside/state")).unwrap()).unwrap();
        assert_eq!(state.job("id").unwrap(), at("beside/state/jobs-1/id"));
    }
}
