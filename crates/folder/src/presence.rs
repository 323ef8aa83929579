//! Whether a coordinator holds a job's folder. The folder's lock is private, so that no other user
//! can keep a launch out. Other users look at a second lock, on which nothing else depends.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use coord_os::files;

use crate::{LOCK_FILE, SCRATCH_FOLDER};

/// In the scratch folder. Like the private lock, it holds the launch's id.
const PUBLIC_LOCK_FILE: &str = "launch";

/// Shows the launch to other users until the file is dropped.
pub(crate) fn show(folder: &Path, launch: &str) -> io::Result<File> {
    let path = folder.join(SCRATCH_FOLDER).join(PUBLIC_LOCK_FILE);
    let _ = fs::remove_file(&path);
    // It is locked before anybody else can open it.
    let mut lock = files::create_private(&path)?;
    files::try_lock(&lock)?;
    lock.write_all(launch.as_bytes())?;
    let _ = files::set_mode(&lock, 0o644);
    Ok(lock)
}

/// The id of the launch whose coordinator holds the folder now.
pub fn current_launch(folder: &Path) -> Option<String> {
    let lock = File::open(folder.join(LOCK_FILE)).or_else(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            File::open(folder.join(SCRATCH_FOLDER).join(PUBLIC_LOCK_FILE))
        }
        _ => Err(error),
    });
    let lock = lock.ok()?;
    files::try_lock_shared(&lock).err()?;
    io::read_to_string(lock).ok()
}
