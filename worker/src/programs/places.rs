//! Where a program's folders are now. Any of them may be renamed or deleted while it runs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_os::folder::OpenFolder;
use coord_proto::wire::{Listing, Preparation, Prepared};
use coord_transport::tree::{self, Links, MAX_FILES};

use super::{bytes_of, descendants, path_from};
use crate::job::code_copy::{self, SENT_FILE};

/// As they were prepared for one start.
pub struct Places {
    pub attachment: String,
    working: OpenFolder,
    first_working: PathBuf,
    /// The job's folder as it was named then, and the copy of the code in it.
    copy: Option<(PathBuf, OpenFolder)>,
    /// The checkpoint folder as it was named then, and the way to it from the working folder. It is
    /// not held open, since a program may put another in its place.
    checkpoints: Option<(PathBuf, PathBuf)>,
}

impl Places {
    pub fn hold(wanted: &Preparation, prepared: &Prepared, job_folder: &Path) -> Result<Self> {
        let open = |path: &Path| {
            OpenFolder::open(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let working = path_from(&prepared.working_folder);
        let checkpoints = wanted.checkpoint_folder.as_ref().map(|given| {
            let given = path_from(given);
            let way = given.strip_prefix(&working).unwrap_or(&given).into();
            (path_from(&prepared.checkpoint_folder), way)
        });
        let has_copy = job_folder.join(SENT_FILE).exists();
        let copy = has_copy.then(|| open(&job_folder.join(code_copy::FOLDER))).transpose()?;
        Ok(Self {
            attachment: wanted.attachment.clone(),
            working: open(&working)?,
            first_working: working,
            copy: copy.map(|copy| (job_folder.into(), copy)),
            checkpoints,
        })
    }

    /// Has a restart follow a user's folder that has moved, since its name may be another's by now.
    pub fn redirect(&self, wanted: &mut Preparation) {
        let is_users = path_from(&wanted.working_folder).is_absolute();
        if let Some(now) = self.working.path().filter(|_| is_users) {
            wanted.working_folder = bytes_of(now);
            wanted.checkpoint_folder = self.checkpoints.as_ref().map(|(_, way)| bytes_of(way));
        }
    }

    pub fn has_lost_copy(&self) -> bool {
        let is_whole = |copy: PathBuf| copy.with_file_name(SENT_FILE).exists();
        self.copy.as_ref().is_some_and(|(_, copy)| !copy.path().is_some_and(is_whole))
    }

    pub fn checkpoint_folder(&self) -> Result<PathBuf> {
        let (first, way) = self.checkpoints.as_ref().context("the job has no such folder")?;
        let folder = self.working.path().map_or_else(|| first.clone(), |it| it.join(way));
        Ok(folder.canonicalize().unwrap_or(folder))
    }

    pub fn list_checkpoints(&self) -> Result<Listing> {
        let (root, mut listing) = loop {
            let root = self.checkpoint_folder()?;
            let was_there = root.is_dir();
            let listing = tree::survey(&root, Links::Keep, MAX_FILES, &|_| false)?;
            // The files of a folder that moves meanwhile would pass for removed.
            if root == self.checkpoint_folder()? {
                break (root, Listing { was_deleted: !was_there, ..listing });
            }
        };
        let (first, way) = self.checkpoints.as_ref().context("the job has no such folder")?;
        listing.was_deleted |= !root.is_dir()
            || self.has_lost_copy()
            || way.is_relative() && self.working.path().is_none();
        let has_moved = self.working.path().is_some_and(|it| it != self.first_working);
        listing.left_out = listing.left_out.or_else(|| strays(first, &root).filter(|_| has_moved));
        let (open, entries) = (descendants::files_being_written(), &listing.entries);
        let within = open.iter().filter_map(|path| path.strip_prefix(&root).ok()?.to_str());
        let is_listed =
            |path: &&str| entries.binary_search_by(|it| it.path.as_str().cmp(path)).is_ok();
        let being_written = within.filter(is_listed).map(Into::into).collect();
        Ok(Listing { being_written, root: bytes_of(root), ..listing })
    }

    /// A program that writes through a full path makes a folder again that has been renamed. This
    /// moves such files to where the job's folder is now.
    pub fn gather_strays(&self, job_folder: &Path) {
        // A folder with a record of its own is somebody's copy of ours.
        let is_remade = |old: &&PathBuf| !is_same(old, job_folder) && !old.join(SENT_FILE).exists();
        let Some(old) = self.copy.as_ref().map(|(old, _)| old).filter(is_remade) else { return };
        let found = tree::survey(old, Links::Keep, usize::MAX, &|_| false).unwrap_or_default();
        for entry in found.entries {
            let (from, to) = (old.join(&entry.path), job_folder.join(&entry.path));
            let _ = fs::create_dir_all(to.parent().unwrap_or(job_folder));
            if fs::rename(from, to).is_ok() {
                let _ = tree::remove(old, &entry.path);
            }
        }
    }

    /// Names those that could not be moved.
    pub fn strays_of_copy(&self, job_folder: &Path) -> Option<String> {
        strays(&self.copy.as_ref()?.0, job_folder)
    }
}

fn is_same(one: &Path, other: &Path) -> bool {
    one.canonicalize().ok() == other.canonicalize().ok()
}

/// They may be another job's, which has taken the name.
fn strays(old: &Path, new: &Path) -> Option<String> {
    let is_empty = |it: Listing| it.entries.is_empty() && it.left_out.is_none();
    let has_any =
        !is_same(old, new) && !tree::survey(old, Links::Keep, 1, &|_| false).is_ok_and(is_empty);
    has_any.then(|| {
        format!(
            "{} has files again, although it has moved to {}. If the program wrote them, take them from there",
            old.display(),
            new.display()
        )
    })
}
