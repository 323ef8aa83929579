//! Writes a shard and indexes it on the way.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::BLOCK_RECORDS;
use coord_os::files::cannot_write;
use xxhash_rust::xxh3::Xxh3Default;

use crate::frame::{Framed, payload_of};
use crate::index::ShardIndex;
use crate::reader::{MAX_BLOCK_BYTES, Reader};
use crate::summary::Summarizer;

const FLUSH_BYTES: usize = 256 << 10;
const WORTH_WRITING_BYTES: usize = 16 << 10;

/// It opens its file for each write, so that thousands of shards can be written side by side.
#[derive(Default)]
pub struct ShardWriter {
    path: PathBuf,
    /// Holds the blocks that are full.
    index: ShardIndex,
    summarizer: Summarizer,
    records: u64,
    bytes: u64,
    /// What is not yet in the file.
    pending: Vec<u8>,
    /// Has seen the open block up to `pending[hashed]`.
    hasher: Xxh3Default,
    hashed: usize,
}

impl ShardWriter {
    pub fn create(path: &Path) -> Result<Self> {
        File::create(path).with_context(|| cannot_write(path))?;
        Ok(Self { path: path.to_owned(), ..Self::default() })
    }

    /// Goes on after the first `bytes` of a shard that was being written, and checks those.
    pub fn resume(path: &Path, bytes: u64) -> Result<Self> {
        (File::options().write(true).open(path).and_then(|file| file.set_len(bytes)))
            .with_context(|| cannot_write(path))?;
        let mut writer = Self { path: path.to_owned(), ..Self::default() };
        let mut reader = Reader::open(path)?;
        while let Some(record) = reader.read_framed()? {
            writer.add(record)?;
            writer.hash_pending();
            writer.forget_pending();
        }
        Ok(writer)
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    /// The size of the file after the next flush.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn write(&mut self, record: Framed<'_>) -> Result<()> {
        self.add(record.0).with_context(|| cannot_write(&self.path))?;
        self.flush_if_full()
    }

    /// Takes a framed record whose checksums are right.
    pub(crate) fn add(&mut self, record: &[u8]) -> Result<()> {
        self.summarizer.add(payload_of(record))?;
        if self.pending.len() >= WORTH_WRITING_BYTES && self.pending.capacity() < FLUSH_BYTES {
            self.pending.reserve(FLUSH_BYTES);
        }
        self.pending.extend_from_slice(record);
        self.bytes += record.len() as u64;
        self.records += 1;
        ensure!(
            self.bytes - self.index.bytes() <= MAX_BLOCK_BYTES,
            "{BLOCK_RECORDS} records may take {MAX_BLOCK_BYTES} bytes at most"
        );
        if self.records.is_multiple_of(BLOCK_RECORDS) {
            self.end_block();
        }
        Ok(())
    }

    pub(crate) fn flush_if_full(&mut self) -> Result<()> {
        if self.pending.len() < FLUSH_BYTES { Ok(()) } else { self.write_pending() }
    }

    /// Puts every record in the file, and frees the buffer.
    pub fn flush(&mut self) -> Result<()> {
        self.write_pending().map(|()| self.pending = Vec::new())
    }

    /// Flushes unless there is little to write, so that the next shard can use the same memory.
    pub fn rest(&mut self) -> Result<()> {
        if self.pending.capacity() < FLUSH_BYTES { Ok(()) } else { self.flush() }
    }

    /// Returns the index. The file is not synced.
    pub fn finish(mut self) -> Result<ShardIndex> {
        if self.bytes > self.index.bytes() {
            self.end_block();
        }
        self.write_pending()?;
        Ok(self.index.with_features(self.summarizer.features().clone()))
    }

    fn write_pending(&mut self) -> Result<()> {
        if !self.pending.is_empty() {
            self.hash_pending();
            let file = File::options().append(true).open(&self.path);
            (file.and_then(|mut file| file.write_all(&self.pending)))
                .with_context(|| cannot_write(&self.path))?;
            self.forget_pending();
        }
        Ok(())
    }

    fn hash_pending(&mut self) {
        self.hasher.update(&self.pending[self.hashed..]);
        self.hashed = self.pending.len();
    }

    fn forget_pending(&mut self) {
        self.pending.clear();
        self.hashed = 0;
    }

    fn end_block(&mut self) {
        self.hash_pending();
        let records = self.records - self.index.records();
        self.index.push_block(records, self.bytes, self.hasher.digest());
        self.hasher.reset();
    }
}
