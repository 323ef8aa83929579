//! Where a shard's blocks lie and what they hold, found by reading it or while writing it.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coord_job::{BLOCK_RECORDS, ShardSummary};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::block_place::BlockPlace;
use crate::frame::{self, FRAME_BYTES};
use crate::reader::{Block, MAX_BLOCK_BYTES, Reader, place};
use crate::summary::{self, Features, Summarizer};
use crate::unpacked::Unpacked;

/// How much of a file is read before its blocks are checked in parallel.
const BATCH_BYTES: usize = 2 << 20;
pub(crate) const NO_RECORDS: &str = "the shard holds no records";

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
    pub fn scan(reader: Reader) -> Result<Self> {
        Self::scan_copying(reader, &mut Unpacked::default())
    }

    pub(crate) fn scan_copying(mut reader: Reader, copy: &mut Unpacked) -> Result<Self> {
        let path = reader.path().to_owned();
        let mut index = Self::default();
        loop {
            // The first block comes alone, so that all others are compared with its features.
            let wanted = if index.records == 0 { 1 } else { BATCH_BYTES };
            let (blocks, outcome) = reader.read_blocks(wanted);
            let checked: Vec<_> =
                blocks.par_iter().map(|block| check(&path, block, &index.features)).collect();
            // Damage is reported in the order of the file, so a failed read waits for its turn.
            for (block, checked) in blocks.iter().zip(checked) {
                let (features, checksum) = checked?;
                summary::merge(&mut index.features, &features)?;
                index.push_block(block.records, block.offset + block.bytes.len() as u64, checksum);
                copy.append(block.bytes)?;
            }
            outcome?;
            if blocks.is_empty() {
                ensure!(index.records > 0, "{}: {NO_RECORDS}", place(&path, 0));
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

    pub(crate) fn place_of(&self, path: &Path, block: usize) -> Result<BlockPlace> {
        let end = (self.block_ends.get(block))
            .with_context(|| format!("{} has no block {block}", path.display()))?;
        let offset = self.block_start(block);
        let records = BLOCK_RECORDS.min(self.records - block as u64 * BLOCK_RECORDS);
        Ok(BlockPlace {
            offset,
            bytes: end - offset,
            records,
            checksum: self.block_checksums[block],
        })
    }

    pub(crate) fn read_block(
        &self,
        path: &Path,
        block: usize,
        read: impl FnOnce(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let BlockPlace { offset: start, bytes: length, records, checksum } =
            self.place_of(path, block)?;
        let bytes = read(start..start + length)?;
        if xxh3_64(&bytes) == checksum && frame::split(&bytes).count() as u64 == records {
            return Ok(bytes);
        }
        check_records(path, start, &bytes)?;
        ensure!(
            bytes.len() as u64 == length,
            "{}: the file ends early; copy or create it again",
            place(path, start + bytes.len() as u64)
        );
        bail!(
            "{}: the records from here on are not the ones that were indexed; restore the file",
            place(path, start)
        )
    }

    pub(crate) fn block_start(&self, block: usize) -> u64 {
        block.checked_sub(1).map_or(0, |previous| self.block_ends[previous])
    }

    pub(crate) fn push_block(&mut self, records: u64, end: u64, checksum: u64) {
        self.records += records;
        self.block_ends.push(end);
        self.block_checksums.push(checksum);
    }

    pub(crate) fn with_features(self, features: Features) -> Self {
        Self { features, ..self }
    }
}

/// Returns `earlier` widened by the block's records, and the block's checksum.
fn check(path: &Path, block: &Block<'_>, earlier: &Features) -> Result<(Features, u64)> {
    let mut summarizer = Summarizer::after(earlier);
    let mut offset = block.offset;
    for record in frame::split(block.bytes) {
        (frame::check_payload(record).and_then(|payload| summarizer.add(payload)))
            .with_context(|| place(path, offset))?;
        offset += record.len() as u64;
    }
    Ok((summarizer.features().clone(), xxh3_64(block.bytes)))
}

/// Checks the records of a block that lies at `offset` in `path`.
fn check_records(path: &Path, mut offset: u64, block: &[u8]) -> Result<()> {
    for payload in frame::records_in(block) {
        offset += (payload.with_context(|| place(path, offset))?.len() + FRAME_BYTES) as u64;
    }
    Ok(())
}
