//! Files that lie in memory.

use std::io;
use std::path::Path;

/// A file that this user's processes can open by its path, until it is dropped. On Linux it lies in
/// memory, and goes with this process however that ends. Elsewhere it is a temporary file.
pub struct MemoryFile {
    #[cfg(target_os = "linux")]
    _descriptor: std::os::fd::OwnedFd,
    #[cfg(target_os = "linux")]
    path: std::path::PathBuf,
    #[cfg(not(target_os = "linux"))]
    path: tempfile::TempPath,
}

impl MemoryFile {
    #[cfg(target_os = "linux")]
    pub fn create() -> io::Result<Self> {
        use std::os::fd::AsRawFd;
        let descriptor = rustix::fs::memfd_create("coord-backup", rustix::fs::MemfdFlags::CLOEXEC)?;
        let path =
            std::fs::canonicalize("/proc/self")?.join(format!("fd/{}", descriptor.as_raw_fd()));
        Ok(Self { _descriptor: descriptor, path })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn create() -> io::Result<Self> {
        Ok(Self { path: tempfile::NamedTempFile::new()?.into_temp_path() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
