//! Files have no modes here: a new one gets the permissions of its folder.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::{FileExt as _, MetadataExt, OpenOptionsExt, symlink_file};
use std::os::windows::io::{AsHandle, AsRawHandle, FromRawHandle};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION, GENERIC_WRITE,
    INVALID_HANDLE_VALUE,
};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_FLAG_BACKUP_SEMANTICS, FILE_FLAG_DELETE_ON_CLOSE,
    FILE_SHARE_DELETE, FILE_SHARE_READ, FILE_SHARE_WRITE, GetDiskFreeSpaceExW,
    GetFileInformationByHandle, LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx,
    ReOpenFile,
};
use windows_sys::Win32::System::IO::OVERLAPPED;

use super::check;

pub trait FileExt {
    /// It moves the file's own position.
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.seek_read(&mut buffer[filled..], offset + filled as u64)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => filled += count,
            }
        }
        Ok(())
    }
}

/// Only a handle that may write can be synced. A folder's names are left to the journal.
pub fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() { Ok(()) } else { File::options().write(true).open(path)?.sync_all() }
}

/// A handle that appends has no right to change the length.
pub fn truncate(file: &File, length: u64) -> io::Result<()> {
    let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    // SAFETY: the file is open.
    let handle = unsafe { ReOpenFile(file.as_raw_handle(), GENERIC_WRITE, sharing, 0) };
    check((handle != INVALID_HANDLE_VALUE).into())?;
    // SAFETY: the handle is new, and nobody else's.
    unsafe { File::from_raw_handle(handle) }.set_len(length)
}

pub fn identity(path: &Path, _metadata: &Metadata) -> io::Result<(u64, u64)> {
    let file =
        File::options().access_mode(0).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?;
    identity_of_open(&file)
}

pub fn identity_of_open(file: &File) -> io::Result<(u64, u64)> {
    let mut found = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the file is open, and the pointer is valid for the call.
    check(unsafe { GetFileInformationByHandle(file.as_raw_handle(), &mut found) })?;
    let index = u64::from(found.nFileIndexHigh) << 32 | u64::from(found.nFileIndexLow);
    Ok((found.dwVolumeSerialNumber.into(), index))
}

pub fn change_times(file: &Metadata) -> [i64; 4] {
    [file.last_write_time() as i64, 0, file.creation_time() as i64, 0]
}

/// A canonical path begins with `\\?\`, which not every user of `PATH` understands.
pub fn full_path(path: &Path) -> io::Result<PathBuf> {
    std::path::absolute(path)
}

pub fn owner(_file: &Metadata) -> u32 {
    0
}

pub fn mode(_file: &Metadata) -> u32 {
    0o755
}

/// A file is as private as its folder.
pub fn is_private(_file: &Metadata) -> bool {
    true
}

pub fn set_mode(_file: &File, _mode: u32) -> io::Result<()> {
    Ok(())
}

pub fn temporary<'a>(_mode: u32) -> tempfile::Builder<'a, 'a> {
    tempfile::Builder::new()
}

/// It is private if its folder is, as those in a user's profile are.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::create_new(path)
}

pub fn make_private(_folder: &Path) -> io::Result<()> {
    Ok(())
}

/// A symbolic link needs a privilege and a hard one the same disk, so it may have to be a copy.
pub fn link(file: &Path, name: &Path) -> io::Result<()> {
    if name.exists() {
        return Err(ErrorKind::AlreadyExists.into());
    }
    symlink_file(file, name).or_else(|_| fs::hard_link(file, name)).or_else(|_| {
        let draft = name.with_added_extension("draft");
        fs::copy(file, &draft).and_then(|_| fs::rename(&draft, name))
    })
}

pub(crate) fn may_be_in_use(error: &io::Error) -> bool {
    is(error, ERROR_ACCESS_DENIED) || is(error, ERROR_SHARING_VIOLATION)
}

pub fn exchange(_first: &Path, _second: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// A handle that only appends cannot be locked.
pub fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(path)
}

pub fn try_lock(file: &File) -> Result<(), TryLockError> {
    lock(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY)
}

pub fn try_lock_shared(file: &File) -> Result<(), TryLockError> {
    lock(file, LOCKFILE_FAIL_IMMEDIATELY)
}

pub fn lock_shared(file: &File) -> io::Result<()> {
    Ok(lock(file, 0)?)
}

/// Nobody else can read a byte that is locked, so it is one far beyond the file's end.
fn lock(file: &File, flags: u32) -> Result<(), TryLockError> {
    let mut place = OVERLAPPED::default();
    place.Anonymous.Anonymous.OffsetHigh = 1 << 30;
    // SAFETY: the file is open and synchronous, so the call is done with `place` when it returns.
    let outcome = unsafe { LockFileEx(file.as_raw_handle(), flags, 0, 1, 0, &mut place) };
    check(outcome).map_err(|error| match is(&error, ERROR_LOCK_VIOLATION) {
        true => TryLockError::WouldBlock,
        false => TryLockError::Error(error),
    })
}

/// A folder cannot be locked, nor renamed while a file in it is open. So this holds a file beside
/// it, which nobody else can open, and which goes when it is closed.
pub fn hold_folder(path: &Path) -> io::Result<Option<File>> {
    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    match options.open(path.with_added_extension("lock")) {
        Err(error) if is(&error, ERROR_SHARING_VIOLATION) => Ok(None),
        other => other.map(Some),
    }
}

pub fn reveal_folder(_path: &Path) {}

fn is(error: &io::Error, code: u32) -> bool {
    error.raw_os_error() == Some(code as i32)
}

pub fn space(path: &Path) -> io::Result<(u64, u64)> {
    let name: Vec<u16> = path.as_os_str().encode_wide().chain([0]).collect();
    let (mut free, mut total) = (0, 0);
    // SAFETY: the name ends in a zero, and the pointers are valid for the call or may be null.
    check(unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &mut free, &mut total, null_mut()) })?;
    Ok((free, total))
}

pub fn duplicate(stream: impl AsHandle) -> io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}

/// What is not Unicode is replaced.
pub fn name_from(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}
