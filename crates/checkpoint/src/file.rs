//! The files of a checkpoint, whose size and checksum are taken while they are streamed.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Small enough that bytes are still in the cache when their checksum is taken.
const CHUNK_BYTES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileSum {
    pub bytes: u64,
    pub crc32c: u32,
}

impl FileSum {
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut sink = Summing { inner: io::sink(), sum: Self::default() };
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, File::open(path)?), &mut sink)?;
        Ok(sink.sum)
    }
}

/// Passes bytes on, and sums them.
pub(crate) struct Summing<W> {
    pub inner: W,
    pub sum: FileSum,
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(&bytes[..bytes.len().min(CHUNK_BYTES)])?;
        self.sum.bytes += written as u64;
        self.sum.crc32c = crc32c::crc32c_append(self.sum.crc32c, &bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub(crate) fn write_file(
    dir: &Path,
    name: &str,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<(String, FileSum)> {
    let path = dir.join(name);
    let failed = || format!("cannot write {}", path.display());
    let mut file =
        Summing { inner: File::create(&path).with_context(failed)?, sum: FileSum::default() };
    fill(&mut file).with_context(failed)?;
    Ok((name.to_owned(), file.sum))
}

pub(crate) fn write_json(file: &mut dyn Write, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    Ok(file.write_all(text.as_bytes())?)
}
