//! Where the job's folder is. A name is never trusted for long, because the folder may be renamed
//! or deleted while the job runs, and another job may then take that name.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf, absolute};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coord_os::files;
use coord_os::folder::OpenFolder;

use crate::{LOCK_FILE, SCRATCH_FOLDER, STOP_FILE, leads_to, presence};

/// Longer than a folder takes to be made again.
const RETURN_DEADLINE: Duration = Duration::from_secs(10);

/// Clones all follow the same folder.
#[derive(Clone)]
pub struct Location {
    /// The path that the user gave.
    first: Arc<Path>,
    /// Tells this launch's status and scratch folder from those of any other.
    launch: Arc<str>,
    claim: Arc<Mutex<Claim>>,
}

struct Claim {
    folder: OpenFolder,
    /// `None` once the launch has ended.
    lock: Option<File>,
    public_lock: Option<File>,
    /// Absolute, since the working folder may be deleted too.
    last_seen: PathBuf,
}

impl Claim {
    fn take(path: &Path, launch: &str) -> Result<Self> {
        let unusable = || {
            format!(
                "cannot use {} as --output_dir. Name a folder that you may write",
                path.display()
            )
        };
        fs::create_dir_all(path).with_context(unusable)?;
        let folder = OpenFolder::open(path).with_context(unusable)?;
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
        files::truncate(&lock, 0)
            .and_then(|()| lock.write_all(launch.as_bytes()))
            .with_context(unusable)?;
        clear_leftovers(path);
        fs::create_dir_all(path.join(SCRATCH_FOLDER).join(launch)).with_context(unusable)?;
        let public_lock = presence::show(path, launch).ok();
        Ok(Self { folder, lock: Some(lock), public_lock, last_seen: absolute(path)? })
    }

    /// A folder that has lost its lock file is open to any other launch, so it is no longer ours.
    fn find(&mut self) -> Option<PathBuf> {
        let path = self.folder.path()?;
        if let Ok(seen) = absolute(&path) {
            self.last_seen = seen;
        }
        leads_to(&path.join(LOCK_FILE), self.lock.as_ref()?).then_some(path)
    }
}

impl Location {
    pub(crate) fn claim(path: &Path) -> Result<Self> {
        let launch = uuid::Uuid::new_v4().to_string();
        let claim = Arc::new(Mutex::new(Claim::take(path, &launch)?));
        Ok(Self { first: path.into(), launch: launch.into(), claim })
    }

    /// While the folder is deleted, this names one that does not exist, so that nothing is written
    /// into whatever has taken its place. Do not create it.
    pub fn path(&self) -> PathBuf {
        let mut claim = self.claim.lock().unwrap();
        claim.find().unwrap_or_else(|| with_suffix(&claim.last_seen, " (deleted)"))
    }

    /// A folder for what is not yet whole. Its name is this launch's alone, so a path into it that
    /// a move has outdated leads nowhere.
    pub fn scratch(&self) -> PathBuf {
        self.path().join(SCRATCH_FOLDER).join(&*self.launch)
    }

    /// Where a file that was named at the launch is now, if it lay in the folder.
    pub fn follow(&self, file: &Path) -> PathBuf {
        file.strip_prefix(&self.first).map_or_else(|_| file.into(), |rest| self.path().join(rest))
    }

    pub(crate) fn launch(&self) -> &str {
        &self.launch
    }

    pub(crate) fn is_held(&self) -> bool {
        self.claim.lock().unwrap().find().is_some()
    }

    /// Waits a while for a folder that was deleted to be made again.
    pub async fn await_return(&self) {
        let started = Instant::now();
        while !self.scratch().is_dir() && started.elapsed() < RETURN_DEADLINE {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Takes the last name again if `is_free` says so of whatever has it, or else one beside it.
    /// `is_free` is also told whether that is the very folder which was held.
    pub(crate) fn reclaim(&self, is_free: impl FnOnce(&Path, bool) -> bool) -> Result<()> {
        let mut claim = self.claim.lock().unwrap();
        if let Some(path) = claim.find() {
            fs::create_dir_all(path.join(SCRATCH_FOLDER).join(&*self.launch))?;
            claim.public_lock = presence::show(&path, &self.launch).ok();
            return Ok(());
        }
        let name = claim.last_seen.clone();
        let is_the_same = claim.folder.path().is_some();
        let again = is_free(&name, is_the_same).then(|| Claim::take(&name, &self.launch).ok());
        *claim = match again.flatten() {
            Some(again) => again,
            None => {
                let beside = with_suffix(&name, &format!("-recovered-{}", &self.launch[..8]));
                Claim::take(&beside, &self.launch)?
            }
        };
        Ok(())
    }

    /// Lets the next launch in, whoever still has a clone.
    pub(crate) fn release(&self, remove_if_empty: bool) {
        let mut claim = self.claim.lock().unwrap();
        // Not every file system removes a folder while a file that was in it is open.
        claim.public_lock = None;
        if let Some(path) = claim.find() {
            clear_leftovers(&path);
            if remove_if_empty && fs::read_dir(&path).is_ok_and(|entries| entries.count() == 1) {
                let _ = fs::remove_file(path.join(LOCK_FILE));
                claim.lock = None;
                let _ = fs::remove_dir(&path);
            }
        }
        claim.lock = None;
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.components().as_path().as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn clear_leftovers(folder: &Path) {
    let _ = fs::remove_dir_all(folder.join(SCRATCH_FOLDER));
    let _ = fs::remove_file(folder.join(STOP_FILE));
}
