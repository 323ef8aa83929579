//! Where a shard's blocks lie and what they hold, found by reading it or while writing it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::{BLOCK_RECORDS, ShardSummary};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::frame::{self, FRAME_BYTES, Writer};
use crate::reader::{self, Reader, place};
use crate::summary::{self, Features, Summarizer};

/// How much of a file is read before its blocks are checked in parallel.
const BATCH_BYTES: u64 = 4 << 20;
const MAX_BLOCK_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardIndex {
    records: u64,
    features: Features,
    /// The byte offset at which each block ends.
    block_ends: Vec<u64>,
    /// XXH3 of each block's framed bytes.
    block_checksums: Vec<u64>,
}

impl ShardIndex {
    /// Reads a whole shard, and checks every record's checksums and features.
    pub fn scan(path: &Path) -> Result<Self> {
        let mut reader = Reader::open(path)?;
        let mut index = Self::default();
        loop {
            let mut batch = Vec::new();
            let outcome = read_batch(&mut reader, &mut batch);
            let blocks: Vec<_> = (batch.par_iter())
                .map(|(offset, block)| Self::of_block(path, *offset, block))
                .collect();
            // Damage is reported in the order of the file, so a failed read waits for its turn.
            blocks.into_iter().try_for_each(|block| index.append(path, block?))?;
            outcome?;
            if batch.is_empty() {
                ensure!(index.records > 0, "{}: the shard holds no records", place(path, 0));
                return Ok(index);
            }
        }
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn bytes(&self) -> u64 {
        self.block_ends.last().copied().unwrap_or(0)
    }

    pub(crate) fn features(&self) -> &Features {
        &self.features
    }

    pub(crate) fn summary(&self) -> ShardSummary {
        let mut hasher = Xxh3::new();
        self.block_checksums.iter().for_each(|checksum| hasher.update(&checksum.to_le_bytes()));
        ShardSummary { records: self.records, fingerprint: hasher.digest() }
    }

    /// The offset from which the contents differ from those of `other`, to within a block.
    pub fn first_difference(&self, other: &Self) -> Option<u64> {
        let pairs = self.block_checksums.iter().zip(&other.block_checksums);
        let equal_blocks = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        (self != other).then(|| self.block_start(equal_blocks))
    }

    /// Whether an index that was read from a manifest is safe to use.
    pub(crate) fn is_consistent(&self) -> bool {
        let blocks = self.block_ends.len();
        let has_sane_size = |block: usize| {
            let size = self.block_ends[block].checked_sub(self.block_start(block));
            size.is_some_and(|size| (1..=MAX_BLOCK_BYTES).contains(&size))
        };
        blocks > 0
            && blocks as u64 == self.records.div_ceil(BLOCK_RECORDS)
            && blocks == self.block_checksums.len()
            && (0..blocks).all(has_sane_size)
    }

    pub(crate) fn read_block(&self, path: &Path, block: usize) -> Result<Vec<u8>> {
        let end = (self.block_ends.get(block))
            .with_context(|| format!("{} has no block {block}", path.display()))?;
        let start = self.block_start(block);
        let mut bytes = Vec::with_capacity((end - start) as usize);
        let mut file = reader::open(path)?;
        (file.seek(SeekFrom::Start(start)))
            .and_then(|_| file.take(end - start).read_to_end(&mut bytes))
            .with_context(|| place(path, start))?;
        let records = for_each_record(path, start, &bytes, |_| Ok(()))?;
        ensure!(
            bytes.len() as u64 == end - start,
            "{}: the file ends early; copy or create it again",
            place(path, start + bytes.len() as u64)
        );
        ensure!(
            xxh3_64(&bytes) == self.block_checksums[block]
                && records == BLOCK_RECORDS.min(self.records - block as u64 * BLOCK_RECORDS),
            "{}: the records from here on are not the ones that were indexed; restore the file",
            place(path, start)
        );
        Ok(bytes)
    }

    pub(crate) fn block_start(&self, block: usize) -> u64 {
        block.checked_sub(1).map_or(0, |previous| self.block_ends[previous])
    }

    fn of_block(path: &Path, offset: u64, block: &[u8]) -> Result<Self> {
        ensure!(
            block.len() as u64 <= MAX_BLOCK_BYTES,
            "{}: {BLOCK_RECORDS} records may take {MAX_BLOCK_BYTES} bytes at most",
            place(path, offset)
        );
        let mut summarizer = Summarizer::default();
        let records = for_each_record(path, offset, block, |payload| summarizer.add(payload))?;
        Ok(Self {
            records,
            features: summarizer.features,
            block_ends: vec![offset + block.len() as u64],
            block_checksums: vec![xxh3_64(block)],
        })
    }

    fn append(&mut self, path: &Path, next: Self) -> Result<()> {
        let offset = self.bytes();
        summary::merge(&mut self.features, &next.features).with_context(|| place(path, offset))?;
        self.records += next.records;
        self.block_ends.extend(next.block_ends);
        self.block_checksums.extend(next.block_checksums);
        Ok(())
    }
}

/// Visits and counts the records of a block that lies at `offset` in `path`.
fn for_each_record<'a>(
    path: &Path,
    mut offset: u64,
    block: &'a [u8],
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<u64> {
    let mut records = 0;
    for payload in frame::records_in(block) {
        let length = payload.and_then(|payload| visit(payload).map(|()| payload.len()));
        offset += (length.with_context(|| place(path, offset))? + FRAME_BYTES) as u64;
        records += 1;
    }
    Ok(records)
}

/// Reads some blocks, each with its offset. After an error `batch` holds what came before it.
fn read_batch(reader: &mut Reader, batch: &mut Vec<(u64, Vec<u8>)>) -> Result<()> {
    let limit = reader.offset() + BATCH_BYTES;
    let mut more = Ok(true);
    while matches!(more, Ok(true)) && reader.offset() < limit {
        let (offset, mut block) = (reader.offset(), Vec::new());
        for _ in 0..BLOCK_RECORDS {
            more = reader.append_framed(&mut block);
            if !matches!(more, Ok(true)) || block.len() as u64 > MAX_BLOCK_BYTES {
                break;
            }
        }
        block.truncate((reader.offset() - offset) as usize);
        if !block.is_empty() {
            batch.push((offset, block));
        }
    }
    more.map(|_| ())
}

/// Writes a new shard and indexes it on the way. It opens the file for each block, so that
/// thousands of shards can be written side by side.
pub struct ShardWriter {
    path: PathBuf,
    index: ShardIndex,
    block: Vec<u8>,
    block_records: u64,
}

impl ShardWriter {
    pub fn create(path: &Path) -> Result<Self> {
        File::create(path).with_context(|| cannot_write(path))?;
        let index = ShardIndex::default();
        Ok(Self { path: path.to_owned(), index, block: Vec::new(), block_records: 0 })
    }

    pub fn write(&mut self, payload: &[u8]) -> Result<()> {
        Writer::new(&mut self.block).write(payload)?;
        self.block_records += 1;
        if self.block_records == BLOCK_RECORDS { self.end_block() } else { Ok(()) }
    }

    /// Syncs the file and returns its index.
    pub fn finish(mut self) -> Result<ShardIndex> {
        if self.block_records > 0 {
            self.end_block()?;
        }
        self.open().and_then(|file| file.sync_all()).with_context(|| cannot_write(&self.path))?;
        Ok(self.index)
    }

    fn open(&self) -> std::io::Result<File> {
        File::options().append(true).open(&self.path)
    }

    fn end_block(&mut self) -> Result<()> {
        let block = ShardIndex::of_block(&self.path, self.index.bytes(), &self.block)?;
        self.index.append(&self.path, block)?;
        (self.open().and_then(|mut file| file.write_all(&self.block)))
            .with_context(|| cannot_write(&self.path))?;
        self.block.clear();
        self.block_records = 0;
        Ok(())
    }
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
