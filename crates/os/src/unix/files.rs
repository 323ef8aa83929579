//! Files: their identity, permissions, locks and way to the disk.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
/// For `read_exact_at`. Do not mix that with reads at the file's own position.
pub use std::os::unix::fs::FileExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Brings a file, or a folder's list of names, to the disk.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Sets the length of a file that is open for appending.
pub fn truncate(file: &File, length: u64) -> io::Result<()> {
    file.set_len(length)
}

/// The same for every path that leads to one file. `metadata` is that of `path`.
pub fn identity(_path: &Path, metadata: &Metadata) -> io::Result<(u64, u64)> {
    Ok((metadata.dev(), metadata.ino()))
}

/// The [`identity`] of an open file, whatever has its name by now.
pub fn identity_of_open(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Times of which one changes whenever the file is written or replaced.
pub fn change_times(file: &Metadata) -> [i64; 4] {
    [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
}

/// An absolute path to something that exists, fit to be handed to other programs.
pub fn full_path(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize()
}

pub fn owner(file: &Metadata) -> u32 {
    file.uid()
}

pub fn mode(file: &Metadata) -> u32 {
    file.mode()
}

/// Whether it is this user's, and closed to all others.
pub fn is_private(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0
}

pub fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))
}

/// Makes temporary files and folders with `mode`, less the umask.
pub fn temporary<'a>(mode: u32) -> tempfile::Builder<'a, 'a> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(mode));
    builder
}

/// A new file that only this user can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Closes a folder, and so all that lies in it, to other users.
pub fn make_private(folder: &Path) -> io::Result<()> {
    if folder.metadata()?.mode() & 0o077 == 0 {
        return Ok(());
    }
    std::fs::set_permissions(folder, Permissions::from_mode(0o700))
}

/// Gives `file` another name.
pub fn link(file: &Path, name: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(file, name)
}

/// Whether a rename may have failed only because another program has a file open.
pub(crate) fn may_be_in_use(_error: &io::Error) -> bool {
    false
}

/// Swaps two files or folders in one step. Not every file system can.
pub fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE)?)
}

/// Opens or creates a file to be locked and appended to. Whoever can read a file can lock it, so it
/// is open only to this user, and to the group of a folder that the group may write.
pub fn open_lock(path: &Path) -> io::Result<File> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    let group = file.metadata()?.gid();
    let folder = path.parent().and_then(|folder| folder.metadata().ok());
    let is_shared = folder.is_some_and(|it| it.gid() == group && it.mode() & 0o022 == 0o020);
    // It may be another member's, or on a file system without modes.
    let _ = set_mode(&file, if is_shared { 0o660 } else { 0o600 });
    Ok(file)
}

pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    file.try_lock()
}

pub fn try_lock_shared(file: &File) -> Result<(), TryLockError> {
    file.try_lock_shared()
}

pub fn lock_shared(file: &File) -> io::Result<()> {
    file.lock_shared()
}

/// Holds a folder, which may still be renamed, until the file is dropped. `None` if another does.
/// Other users cannot open it, and so cannot hold it, until [`reveal_folder`].
pub fn hold_folder(path: &Path) -> io::Result<Option<File>> {
    let folder = File::open(path)?;
    let _ = set_mode(&folder, folder.metadata()?.mode() & !0o044);
    // Other errors mean a file system without locks, which is no reason to stop.
    let is_held = matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
    Ok((!is_held).then_some(folder))
}

/// Lets those who may enter a folder that was held list it again.
pub fn reveal_folder(path: &Path) {
    if let Ok(mode) = path.metadata().map(|folder| folder.mode()) {
        let _ = std::fs::set_permissions(path, Permissions::from_mode(mode | (mode & 0o011) << 2));
    }
}

/// The bytes that are free for this user, and all bytes, of the disk under `path`.
pub fn space(path: &Path) -> io::Result<(u64, u64)> {
    let status = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
    Ok((bytes(status.f_bavail), bytes(status.f_blocks)))
}

/// A standard stream without its buffer and its lock.
pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Undoes [`OsStr::as_encoded_bytes`].
pub fn name_from(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).into()
}
