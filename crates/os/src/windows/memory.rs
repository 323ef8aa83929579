//! Files that lie in memory.

use std::io;
use std::path::Path;

/// A temporary file, which Windows keeps in its cache while there is memory for it.
pub struct MemoryFile(tempfile::TempPath);

impl MemoryFile {
    pub fn create() -> io::Result<Self> {
        Ok(Self(tempfile::NamedTempFile::new()?.into_temp_path()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}
