//! Where a file's records lie, found from their lengths alone, so that it can be cut up quickly.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::OrRefuse;
use coord_os::files::FileExt;
use rayon::prelude::*;

use crate::frame::{HEADER_BYTES, first_payload, is_header};
use crate::index::NO_RECORDS;
use crate::reader::{Reader, open, place};
use crate::summary::{self, Features, Summarizer};
use crate::unpacked::Unpacked;
use crate::writer::ShardWriter;

/// A large file is walked in parts of about this size, side by side.
const PART_BYTES: u64 = 8 << 20;
/// How far the start of a part's first record is looked for.
const SEARCH_BYTES: usize = 32 << 10;

pub struct Outline {
    path: PathBuf,
    unpacked: Unpacked,
    records: u64,
    /// Some records' numbers, each with its offset.
    marks: Vec<(u64, u64)>,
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
        let reader = Reader::open(path)?;
        if !reader.is_compressed()
            && let Some(outline) = Self::in_parts(path)
        {
            return Ok(outline);
        }
        let unpacked = Unpacked::begin(&reader, scratch)?;
        Self::walk(reader, unpacked)
    }

    /// Guesses where records start. A guess is right if the part before it ends with a whole
    /// record. After a wrong one or damage, a walk of the whole file must tell which it was.
    fn in_parts(path: &Path) -> Option<Self> {
        let file = open(path).ok()?;
        let size = file.metadata().ok()?.len();
        let (mut bounds, mut window) = (vec![0], vec![0; SEARCH_BYTES]);
        for start in (1..size / PART_BYTES).map(|part| part * PART_BYTES) {
            file.read_exact_at(&mut window, start).ok()?;
            let found = window.array_windows::<HEADER_BYTES>().position(is_header);
            bounds.extend(found.map(|place| start + place as u64));
        }
        bounds.push(size);
        let parts = bounds.par_windows(2).map(|part| {
            Self::walk(Reader::open_at(path, path, part[0]..part[1]).ok()?, Unpacked::default())
                .ok()
        });
        parts.collect::<Option<Vec<_>>>()?.into_iter().reduce(|mut whole, part| {
            let before = whole.records;
            whole.marks.extend(part.marks.iter().map(|&(number, start)| (before + number, start)));
            Self { records: before + part.records, ..whole }
        })
    }

    fn walk(mut reader: Reader, mut unpacked: Unpacked) -> Result<Self> {
        let path = reader.path().to_owned();
        let (mut records, mut marks, mut first) = (0, Vec::new(), Summarizer::default());
        loop {
            let (blocks, outcome) = reader.read_blocks(1);
            outcome?;
            let Some(block) = blocks.first() else { break };
            if records == 0 {
                (first_payload(block.bytes).and_then(|payload| first.add(payload)))
                    .with_context(|| place(&path, block.offset))?;
            }
            unpacked.append(block.bytes)?;
            marks.push((records, block.offset));
            records += block.records;
        }
        ensure!(records > 0, "{}: {NO_RECORDS}", place(&path, 0));
        Ok(Self { path, unpacked, records, marks, features: first.features().clone() })
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    /// Checks and copies the records `wanted`, which must not be none. Damage is a `Refusal`.
    pub fn copy(&self, wanted: Range<u64>, output: &mut ShardWriter) -> Result<()> {
        let after = self.marks.partition_point(|&(number, _)| number <= wanted.start);
        let ((first, start), data) = (self.marks[after - 1], self.unpacked.path_or(&self.path));
        let mut reader = Reader::open_at(data, &self.path, start..u64::MAX)?;
        for number in first..wanted.end {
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
