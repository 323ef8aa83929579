//! A folder that is held open, so that it can be found after it or a parent has been renamed.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub struct OpenFolder {
    handle: File,
    opened_at: PathBuf,
}

impl OpenFolder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { handle: File::open(path)?, opened_at: path.into() })
    }

    /// Where the folder is now: the path that opened it, for as long as that leads to it.
    /// `None` once it has been removed, as it is by a move to another disk.
    pub fn path(&self) -> Option<PathBuf> {
        if self.is_at(&self.opened_at) {
            return Some(self.opened_at.clone());
        }
        current_path(&self.handle).ok().filter(|path| self.is_at(path))
    }

    fn is_at(&self, path: &Path) -> bool {
        // The handle keeps its inode's number from going to another folder.
        let (Ok(held), Ok(found)) = (self.handle.metadata(), path.metadata()) else { return false };
        (held.dev(), held.ino()) == (found.dev(), found.ino()) && found.nlink() > 0
    }
}

#[cfg(not(target_vendor = "apple"))]
fn current_path(handle: &File) -> io::Result<PathBuf> {
    use std::os::fd::AsRawFd;
    std::fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

#[cfg(target_vendor = "apple")]
fn current_path(handle: &File) -> io::Result<PathBuf> {
    Ok(super::files::name_from(rustix::fs::getpath(handle)?.as_bytes()).into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_is_followed_and_never_taken_for_its_successor() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(at("runs/job")).unwrap();
        let folder = OpenFolder::open(&at("runs/job")).unwrap();
        assert_eq!(folder.path(), Some(at("runs/job")));
        fs::rename(at("runs"), at("old")).unwrap();
        fs::create_dir_all(at("runs/job")).unwrap();
        assert_eq!(folder.path(), Some(at("old/job")));
        fs::remove_dir(at("old/job")).unwrap();
        fs::create_dir(at("old/job")).unwrap();
        assert_eq!(folder.path(), None);
    }
}
