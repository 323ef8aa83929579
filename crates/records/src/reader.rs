//! Reads the records of a file in order.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::frame::{self, CUT_SHORT, FRAME_BYTES, HEADER_BYTES};

/// How every error names the record that it is about.
pub(crate) fn place(path: &Path, offset: u64) -> String {
    format!("{}: byte offset {offset}", path.display())
}

pub(crate) fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Whether the file starts as a TFRecord file does, whatever its name.
pub fn is_tfrecord(path: impl AsRef<Path>) -> Result<bool> {
    let path = path.as_ref();
    let mut start = Vec::new();
    (open(path)?.take(HEADER_BYTES as u64).read_to_end(&mut start))
        .with_context(|| format!("cannot read {}", path.display()))?;
    // No text has a small 64-bit length in front, so a shard damaged there is still a shard.
    let plausible = |header: &[u8; HEADER_BYTES]| header[2..8] == [0; 6];
    Ok(start.first_chunk().is_some_and(|header| frame::is_header(header) || plausible(header)))
}

/// A stream of records, whose errors name the file and the byte offset.
pub struct Reader {
    input: BufReader<File>,
    path: PathBuf,
    offset: u64,
    record: Vec<u8>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let input = BufReader::with_capacity(256 << 10, open(path)?);
        Ok(Self { input, path: path.to_owned(), offset: 0, record: Vec::new() })
    }

    /// Where the next record starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next payload, with its checksums verified, or `None` at the end of the file.
    pub fn read(&mut self) -> Result<Option<&[u8]>> {
        let offset = self.offset;
        let mut record = std::mem::take(&mut self.record);
        record.clear();
        if !self.append_framed(&mut record)? {
            return Ok(None);
        }
        self.record = record;
        frame::first_payload(&self.record).map(Some).with_context(|| place(&self.path, offset))
    }

    /// Appends the next record as it is stored, leaving its payload's checksum to the caller.
    pub(crate) fn append_framed(&mut self, output: &mut Vec<u8>) -> Result<bool> {
        let length = self.copy_record(output).with_context(|| place(&self.path, self.offset))?;
        self.offset += length as u64;
        Ok(length > 0)
    }

    fn copy_record(&mut self, output: &mut Vec<u8>) -> Result<usize> {
        let start = output.len();
        if self.copy(HEADER_BYTES, output)? == 0 {
            return Ok(0);
        }
        let header = output[start..].first_chunk().context(CUT_SHORT)?;
        if self.offset == 0 && !frame::is_header(header) {
            bail!(explain_start(header));
        }
        let length = frame::payload_length(header)? + FRAME_BYTES;
        self.copy(length - HEADER_BYTES, output)?;
        ensure!(output.len() - start == length, CUT_SHORT);
        Ok(length)
    }

    fn copy(&mut self, count: usize, output: &mut Vec<u8>) -> Result<usize> {
        Ok((&mut self.input).take(count as u64).read_to_end(output)?)
    }
}

fn explain_start(header: &[u8]) -> &'static str {
    match header {
        [0x1f, 0x8b, ..] => "the file is compressed with gzip; unpack it with `gunzip` first",
        [0x78, 0x01 | 0x9c | 0xda, 1..=255, ..] => {
            "the file is compressed with zlib; write it without compression"
        }
        _ => "this is not a TFRecord file, or its first record is damaged",
    }
}
