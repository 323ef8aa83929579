//! The size and checksum of a file, taken while it is streamed.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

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
        let mut sink = Summing::new(io::sink());
        io::copy(&mut BufReader::with_capacity(CHUNK_BYTES, File::open(path)?), &mut sink)?;
        Ok(sink.sum)
    }
}

/// Passes bytes on, and sums them.
pub(crate) struct Summing<W> {
    inner: W,
    pub sum: FileSum,
}

impl<W> Summing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, sum: FileSum::default() }
    }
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
