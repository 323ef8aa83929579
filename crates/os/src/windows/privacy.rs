//! Files have no modes here: a new one is as private as its folder.

use std::io::{self, ErrorKind};
use std::path::Path;

pub fn create_folder(path: &Path) -> io::Result<bool> {
    match std::fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(false),
        other => other.map(|()| true),
    }
}

pub fn close_folder(_path: &Path) {}

pub fn inherit_from(_inputs: &[impl AsRef<Path>], _output: &Path) {}

pub fn current_mask() -> u32 {
    0
}
