//! Files have no owner or mode to compare here, and no link takes on the permissions of its folder.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;

pub fn is_own(_file: &Metadata) -> bool {
    true
}

pub fn is_own_alone(_file: &Metadata) -> bool {
    true
}

pub fn replace_by_link(_target: &Path, _file: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn link_to_open(_file: &File, path: &Path, name: &Path) -> io::Result<()> {
    std::fs::hard_link(path.canonicalize()?, name)
}
