//! Where a file's records lie, found from their lengths alone, so that it can be cut up quickly.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::{BLOCK_RECORDS, OrRefuse};
use rayon::prelude::*;

use crate::frame::first_payload;
use crate::index::NO_RECORDS;
use crate::reader::{Reader, place};
use crate::summary::{self, Features, Summarizer};
use crate::unpacked::Unpacked;
use crate::writer::ShardWriter;

pub struct Outline {
    path: PathBuf,
    unpacked: Unpacked,
    records: u64,
    block_starts: Vec<u64>,
    /// Those of the first record.
    features: Features,
}

impl Outline {
    /// Outlines files that must hold the same features. Compressed ones are unpacked to `scratch`.
    pub fn of_all(paths: &[PathBuf], scratch: &Path) -> Result<Vec<Self>> {
        let outlines: Vec<_> = paths.par_iter().map(|path| Self::of(path, scratch)).collect();
        let outlines = outlines.into_iter().collect::<Result<Vec<_>>>()?;
        summary::of_files(outlines.iter().map(|outline| (&*outline.path, &outline.features)))?;
        Ok(outlines)
    }

    fn of(path: &Path, scratch: &Path) -> Result<Self> {
        let mut reader = Reader::open(path)?;
        let mut unpacked = Unpacked::begin(&reader, scratch)?;
        let (mut records, mut block_starts, mut first) = (0, Vec::new(), Summarizer::default());
        loop {
            let (blocks, outcome) = reader.read_blocks(1);
            outcome?;
            let Some(block) = blocks.first() else { break };
            if records == 0 {
                (first_payload(block.bytes).and_then(|payload| first.add(payload)))
                    .with_context(|| place(path, 0))?;
            }
            unpacked.append(block.bytes)?;
            block_starts.push(block.offset);
            records += block.records;
        }
        ensure!(records > 0, "{}: {NO_RECORDS}", place(path, 0));
        let features = first.features().clone();
        Ok(Self { path: path.to_owned(), unpacked, records, block_starts, features })
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    /// Checks and copies the records `wanted`, which must not be none. Damage is a `Refusal`.
    pub fn copy(&self, wanted: Range<u64>, output: &mut ShardWriter) -> Result<()> {
        let block = wanted.start / BLOCK_RECORDS;
        let start = self.block_starts[block as usize];
        let mut reader = Reader::open_at(self.unpacked.path_or(&self.path), &self.path, start)?;
        for number in block * BLOCK_RECORDS..wanted.end {
            let offset = reader.offset();
            let here = || place(&self.path, offset);
            let record = reader.read_framed().or_refuse()?;
            let record = record.with_context(|| format!("{}: the file has shrunk", here()))?;
            if number >= wanted.start {
                output.add(record).with_context(here).or_refuse()?;
                output.flush_if_full()?;
            }
        }
        Ok(())
    }
}
