//! A scratch copy of a compressed shard, in which blocks can be read in any order.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempPath;

use crate::reader::Reader;

/// Nothing, for a shard that is not compressed. The copy goes when this is dropped.
#[derive(Debug, Default)]
pub struct Unpacked(Option<TempPath>);

impl Unpacked {
    pub fn begin(reader: &Reader, scratch: &Path) -> Result<Self> {
        if !reader.is_compressed() {
            return Ok(Self(None));
        }
        let file = tempfile::Builder::new().prefix(".unpacked-").tempfile_in(scratch);
        Ok(Self(Some(file.with_context(|| cannot_unpack(scratch))?.into_temp_path())))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(path) = &self.0 else { return Ok(()) };
        (File::options().append(true).open(path).and_then(|mut file| file.write_all(bytes)))
            .with_context(|| cannot_unpack(path))
    }

    pub fn path(&self) -> Option<&Path> {
        self.0.as_deref()
    }

    pub fn path_or<'a>(&'a self, original: &'a Path) -> &'a Path {
        self.path().unwrap_or(original)
    }
}

fn cannot_unpack(place: &Path) -> String {
    format!("cannot unpack a compressed shard to {}", place.display())
}
