//! A job's folder on the worker: the checkpoints and reports that the coordinator has yet to
//! acknowledge. It outlasts the worker, so that nothing is lost when every process dies.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use coord_checkpoint::Receipt;
use coord_job::{StatePart, StateVersion};
use coord_os::files::{self, Durability};
use coord_proto::wire::{FromRank, from_rank};
use coord_transport::copy_layout;
use coord_transport::files::plain_name;

use crate::code_copy;
use crate::state::StateFolder;

/// Framed [`FromRank`] messages, of which the last may be torn.
const REPORTS_FILE: &str = "reports";
/// Says in words whose job it is. It may be missing.
pub const OWNER_FILE: &str = "owner";

/// Removing more bytes than this could hold up the worker's heartbeats.
const SLOW_TO_REMOVE: u64 = 1 << 30;

pub struct Store {
    state: Arc<StateFolder>,
    job: String,
    /// By step, and then an evaluation after its step.
    reports: BTreeMap<(u64, bool), (StateVersion, FromRank)>,
    /// `None` after a write has failed, until the file is next written whole.
    file: Option<File>,
}

impl Store {
    pub fn open(state: Arc<StateFolder>, job: &str) -> Result<Self> {
        let folder = state.job(plain_name(job)?)?;
        let mut store = Self { state, job: job.into(), reports: BTreeMap::new(), file: None };
        let bytes = fs::read(folder.join(REPORTS_FILE)).unwrap_or_default();
        let mut rest = &bytes[..];
        while let Ok(report) = coord_proto::read_frame(&mut rest) {
            store.keep(&report);
        }
        remove_partial_files(&folder);
        store.rewrite();
        Ok(store)
    }

    /// Where it is now. It is made again if it has been removed.
    pub fn folder(&self) -> Result<PathBuf> {
        self.state.job(&self.job)
    }

    /// Writes what the folder lacks, as after it has been emptied.
    pub fn restore(&mut self, owner: &str) {
        let Ok(folder) = self.folder() else { return };
        if !folder.join(REPORTS_FILE).exists() {
            self.rewrite();
        }
        if !fs::read(folder.join(OWNER_FILE)).is_ok_and(|stored| stored == owner.as_bytes()) {
            let _ = fs::write(folder.join(OWNER_FILE), owner);
        }
    }

    /// Every rank reports each step and evaluation. Returns whether this one is new.
    pub fn keep(&mut self, report: &FromRank) -> bool {
        let (version, is_evaluation) = match &report.message {
            Some(from_rank::Message::Stepped(stepped)) => (stepped.version, false),
            Some(from_rank::Message::Evaluated(evaluated)) => (evaluated.version, true),
            _ => return false,
        };
        let version = StateVersion::from(version.unwrap_or_default());
        let key = (version.step, is_evaluation);
        if self.reports.get(&key).is_some_and(|(kept, _)| *kept >= version) {
            return false;
        }
        self.reports.insert(key, (version, report.clone()));
        self.file.take_if(|file| file.write_all(&coord_proto::frame(report)).is_err());
        true
    }

    pub fn reports(&self) -> impl Iterator<Item = &FromRank> {
        self.reports.values().map(|(_, report)| report)
    }

    pub fn forget_reports_to(&mut self, step: u64) {
        self.reports = self.reports.split_off(&(step, true));
        self.rewrite();
    }

    fn rewrite(&mut self) {
        let bytes: Vec<u8> = self.reports().flat_map(coord_proto::frame).collect();
        let write = |folder: PathBuf| {
            files::replace(&folder.join(REPORTS_FILE), &bytes[..], Durability::Cached)
        };
        // Windows does not replace an open file on every file system.
        self.file = None;
        self.file = self.folder().ok().and_then(|folder| write(folder).ok());
    }

    /// Oldest first.
    pub fn checkpoints(&self) -> Vec<StatePart> {
        self.folder().map(|folder| checkpoints_in(&folder)).unwrap_or_default()
    }

    pub fn remove_checkpoints(&self, mut is_unwanted: impl FnMut(StateVersion) -> bool) {
        let Ok(folder) = self.folder() else { return };
        for name in names_in(&folder).filter(|name| version_of(name).is_some_and(&mut is_unwanted))
        {
            self.remove(&name);
        }
    }

    /// Removes a folder within the job's.
    pub fn remove(&self, name: &str) {
        let Ok(path) = self.folder().map(|folder| folder.join(name)) else { return };
        let unseen = path.with_file_name(format!("removed-{name}"));
        if files::bytes_below(&path) > SLOW_TO_REMOVE && fs::rename(&path, &unseen).is_ok() {
            std::thread::spawn(move || fs::remove_dir_all(unseen));
        } else {
            let _ = fs::remove_dir_all(path);
        }
    }
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    files::entries(folder).filter_map(|entry| entry.file_name().into_string().ok())
}

fn version_of(name: &str) -> Option<StateVersion> {
    StateVersion::of_folder(name).or(StateVersion::of_part_folder(name))
}

/// Even one that cannot be read now may be the only copy.
fn is_checkpoint(folder: &Path, name: &str) -> bool {
    StateVersion::of_folder(name).is_some()
        || (StateVersion::of_part_folder(name).is_some() && Receipt::is_in(&folder.join(name)))
}

pub fn has_checkpoint(folder: &Path) -> bool {
    names_in(folder).any(|name| is_checkpoint(folder, &name))
}

/// What the folder `name` holds of a checkpoint, if anything.
fn checkpoint_in(folder: &Path, name: &str) -> Option<StatePart> {
    StateVersion::of_folder(name).map(StatePart::whole).or_else(|| {
        let version = StateVersion::of_part_folder(name)?;
        Some(StatePart { version, pieces: Receipt::of_folder(&folder.join(name)).ok()?.pieces })
    })
}

/// Whole ones and parts of ones, oldest first.
pub fn checkpoints_in(folder: &Path) -> Vec<StatePart> {
    let mut all: Vec<_> =
        names_in(folder).filter_map(|name| checkpoint_in(folder, &name)).collect();
    all.sort_unstable_by_key(|part| part.version);
    all
}

fn remove_partial_files(folder: &Path) {
    let kept = [REPORTS_FILE, OWNER_FILE, copy_layout::ROOT, code_copy::SENT_FILE];
    let is_whole = |name: &str| kept.contains(&name) || is_checkpoint(folder, name);
    for name in names_in(folder).filter(|name| !is_whole(name)) {
        let _ =
            fs::remove_dir_all(folder.join(&name)).or_else(|_| fs::remove_file(folder.join(&name)));
    }
}

/// Removes the state that was sent for generations that never loaded it, all but `kept`.
pub fn remove_incoming(folder: &Path, kept: &str) {
    for name in names_in(folder).filter(|name| name.starts_with("incoming-") && name != kept) {
        let _ = fs::remove_dir_all(folder.join(name));
    }
}

/// Whether a job's folder holds a checkpoint, or may hold what a user's program wrote.
pub fn is_needed(folder: &Path) -> bool {
    has_checkpoint(folder) || !matches!(code_copy::bytes_written(folder), Ok(None))
}

/// For a job with no process left. Its folder stays only if it [`is_needed`].
pub fn tidy(folder: &Path) {
    if is_needed(folder) {
        code_copy::prune(folder);
        remove_partial_files(folder);
    } else {
        let _ = fs::remove_dir_all(folder);
    }
}

#[cfg(test)]
mod tests {
    use coord_job::Report;

    use super::*;

    fn steps(store: &Store) -> Vec<(u64, u64)> {
        let step = |report: &FromRank| match report.clone().try_into().unwrap() {
            Report::Stepped { generation, metrics, .. } => (generation, metrics.step),
            other => panic!("{other:?}"),
        };
        store.reports().map(step).collect()
    }

    #[test]
    fn reports_of_version_1_open_up_to_a_torn_end_and_go_once_acknowledged() {
        let folder = tempfile::tempdir().unwrap();
        let state = Arc::new(StateFolder::claim(folder.path(), None).unwrap());
        let stored = include_bytes!("../tests/fixtures/jobs-1/reports");
        fs::write(
            state.job("id").unwrap().join(REPORTS_FILE),
            [&stored[..], &stored[..9]].concat(),
        )
        .unwrap();
        let mut store = Store::open(state.clone(), "id").unwrap();
        assert_eq!(steps(&store), [(1, 1), (1, 2), (2, 3)]);
        let again = store.reports().last().unwrap().clone();
        assert!(!store.keep(&again));
        store.forget_reports_to(2);
        assert_eq!(steps(&Store::open(state, "id").unwrap()), [(2, 3)]);
    }
}
