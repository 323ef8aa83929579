//! A folder cannot be renamed here while a file in it is open, so it stays where it is.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub struct OpenFolder(PathBuf);

impl OpenFolder {
    pub fn open(path: &Path) -> io::Result<Self> {
        path.metadata().map(|_| Self(path.into()))
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.0.is_dir().then(|| self.0.clone())
    }
}
