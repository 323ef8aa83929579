//! Where a program's folders are now. Any of them may be renamed or deleted while it runs.

use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use coord_os::folder::OpenFolder;
use coord_proto::wire::{Listing, Preparation, Prepared};
use coord_transport::copy_layout::{PARENT, ROOT, result_path};
use coord_transport::tree::{self, Links, MAX_FILES, move_file};

use super::{bytes_of, descendants, path_from};
use crate::code_copy::{self, SENT_FILE};

/// Beside the copy, for the older of two files that were written under its two names.
const DISPLACED: &str = "_displaced";

/// As they were prepared for one start.
pub struct ProgramFolders {
    working: OpenFolder,
    copy: Option<Copy>,
    checkpoints: Option<Checkpoints>,
}

struct Copy {
    /// As it was named then.
    first_job_folder: PathBuf,
    job_folder: OpenFolder,
    code: OpenFolder,
}

/// The folder itself is not held open, since a program may put another in its place.
struct Checkpoints {
    /// As it was named then.
    first: PathBuf,
    /// The working folder, or the one above it to which a path such as `../saved` leads.
    base: OpenFolder,
    first_base: PathBuf,
    /// From there, unless it is a full path.
    way: PathBuf,
}

fn open(path: &Path) -> Result<OpenFolder> {
    OpenFolder::open(path).with_context(|| coord_os::files::cannot_read(path))
}

impl Checkpoints {
    fn hold(given: &Path, first: PathBuf, working: &Path) -> Result<Self> {
        let given = given.strip_prefix(working).unwrap_or(given);
        let leads_up = |it: &Component<'_>| matches!(it, Component::ParentDir | Component::CurDir);
        let up: PathBuf = given.components().take_while(leads_up).collect();
        let first_base = working.join(up).canonicalize()?;
        let way = given.components().skip_while(leads_up).collect();
        Ok(Self { first, base: open(&first_base)?, first_base, way })
    }

    fn folder(&self) -> PathBuf {
        let folder = self.base.path().map_or_else(|| self.first.clone(), |it| it.join(&self.way));
        folder.canonicalize().unwrap_or(folder)
    }
}

impl ProgramFolders {
    pub fn hold(wanted: &Preparation, prepared: &Prepared, job_folder: &Path) -> Result<Self> {
        let working = path_from(&prepared.working_folder);
        let checkpoints = wanted.checkpoint_folder.as_ref().map(|given| {
            Checkpoints::hold(&path_from(given), path_from(&prepared.checkpoint_folder), &working)
        });
        let copy = job_folder.join(SENT_FILE).exists().then(|| {
            anyhow::Ok(Copy {
                first_job_folder: job_folder.into(),
                job_folder: open(job_folder)?,
                code: open(&code_copy::folder(job_folder))?,
            })
        });
        Ok(Self {
            working: open(&working)?,
            copy: copy.transpose()?,
            checkpoints: checkpoints.transpose()?,
        })
    }

    /// Has a restart follow a user's folder that has moved, since its name may be another's by now.
    pub fn redirect(&self, wanted: &mut Preparation) {
        let asked = path_from(&wanted.working_folder);
        if let Some(now) = self.working.path().filter(|now| asked.is_absolute() && *now != asked) {
            wanted.working_folder = bytes_of(now);
            wanted.checkpoint_folder = self.checkpoints.as_ref().map(|it| bytes_of(it.folder()));
        }
    }

    pub fn has_lost_copy(&self) -> bool {
        self.copy.as_ref().is_some_and(|copy| {
            let has_record = copy.job_folder.path().is_some_and(|it| it.join(SENT_FILE).exists());
            !has_record || copy.code.path().is_none()
        })
    }

    fn checkpoints(&self) -> Result<&Checkpoints> {
        self.checkpoints.as_ref().context("the job has no such folder")
    }

    pub fn checkpoint_folder(&self) -> Result<PathBuf> {
        Ok(self.checkpoints()?.folder())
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
        let Checkpoints { first, base, first_base, way } = self.checkpoints()?;
        listing.was_deleted |=
            !root.is_dir() || self.has_lost_copy() || way.is_relative() && base.path().is_none();
        let has_moved = base.path().is_some_and(|it| it != *first_base);
        listing.left_out = listing.left_out.or_else(|| strays(first, &root).filter(|_| has_moved));
        let open = descendants::files_being_written();
        let within = open.iter().filter_map(|path| path.strip_prefix(&root).ok()?.to_str());
        let is_listed =
            |path: &&str| listing.entries.binary_search_by(|it| it.path.as_str().cmp(path)).is_ok();
        let being_written = within.filter(is_listed).map(Into::into).collect();
        Ok(Listing { being_written, root: bytes_of(root), ..listing })
    }

    /// A program that writes through a full path makes a folder again that has been renamed. This
    /// moves such files to where the job's folder is now.
    pub fn gather_strays(&self, job_folder: &Path) {
        // A folder with a record of its own is somebody's copy of ours.
        let is_remade = |old: &&PathBuf| !is_same(old, job_folder) && !old.join(SENT_FILE).exists();
        let old = self.copy.as_ref().map(|it| &it.first_job_folder).filter(is_remade);
        let Some(old) = old.map(|it| it.join(ROOT)) else { return };
        let found = tree::survey(&old, Links::Keep, usize::MAX, &|_| false).unwrap_or_default();
        for entry in found.entries {
            if gather(&old, &job_folder.join(ROOT), &entry.path).is_ok() {
                let _ = tree::remove(&old, &entry.path);
            }
        }
    }

    /// Names those that could not be moved.
    pub fn strays_of_copy(&self, job_folder: &Path) -> Option<String> {
        strays(&self.copy.as_ref()?.first_job_folder.join(ROOT), &job_folder.join(ROOT))
    }
}

/// Where both roots have the file, the newer one gets its path and the other is kept apart.
fn gather(old_root: &Path, root: &Path, path: &str) -> io::Result<()> {
    let stray = old_root.join(path);
    let place = root.join(path);
    let apart = root.join(PARENT).join(DISPLACED).join(result_path(path));
    if let Ok(there) = place.symlink_metadata() {
        if there.is_dir() || there.modified()? > stray.symlink_metadata()?.modified()? {
            return move_file(&stray, &apart);
        }
        move_file(&place, &apart)?;
    }
    move_file(&stray, &place)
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
