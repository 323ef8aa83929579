//! Cuts text between documents.
//!
//! One reading finds where documents end. The pieces are then copied side by side, straight from
//! the input wherever it already is plain UTF-8, and else from a scratch file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_corpus::Progress;
use coord_corpus::text::{FlatText, Run, Texts, for_each_separator};
use coord_job::{OrRefuse, refuse};
use coord_os::files::{FileExt, cannot_read, cannot_write};
use rayon::prelude::*;
use tempfile::NamedTempFile;

use super::blanks;
use crate::inputs::total_bytes;
use crate::output::Kind;
use crate::progress::with_bar;

/// Past this many places to cut, every other one is forgotten.
const MAX_CUTS: usize = 1 << 21;
/// How much of a plain file one task looks through, and how many tasks' findings are held at once.
const PART_BYTES: u64 = 128 << 10;
const PARTS: u64 = 64;

pub fn split(texts: &Texts, shards: usize, folder: &Path) -> Result<()> {
    let scratch = NamedTempFile::new_in(folder).with_context(|| cannot_write(folder))?;
    let mut whole = Whole::new(&scratch);
    with_bar("reading", total_bytes(&texts.paths), |bar| {
        texts.paths.iter().try_for_each(|path| whole.add_file(path, texts, bar))
    })?;
    let documents = whole.cuts.len();
    if documents == 0 {
        refuse!("{}", texts.no_text());
    } else if documents < shards {
        refuse!(
            "the text holds {documents} documents, too few for {shards} shards; \
             put a blank line between documents, or ask for fewer shards"
        );
    }
    whole.cuts[documents - 1] = whole.bytes;
    let bounds = balanced_bounds(&whole.cuts, shards);
    warn_if_uneven(&bounds);
    with_bar("splitting", whole.bytes, |bar| {
        bounds.par_windows(2).enumerate().try_for_each(|(index, bounds)| {
            let path = folder.join(Kind::Text.shard_name(index));
            whole.copy(bounds[0]..bounds[1], &path).with_context(|| cannot_write(&path))?;
            bar(bounds[1] - bounds[0]);
            Ok(())
        })
    })
}

/// Bytes of a file that are the text from `start` on.
struct Extent {
    start: u64,
    file: PathBuf,
    stored: Range<u64>,
}

/// All the text, end to end.
struct Whole<'a> {
    extents: Vec<Extent>,
    bytes: u64,
    /// Where documents end, with their blank line.
    cuts: Vec<u64>,
    /// The least distance between cuts.
    spacing: u64,
    /// Where the last blank line ends.
    blank_end: u64,
    scratch: &'a NamedTempFile,
    scratch_bytes: u64,
}

impl<'a> Whole<'a> {
    fn new(scratch: &'a NamedTempFile) -> Self {
        let (extents, bytes, cuts, spacing, blank_end, scratch_bytes) = Default::default();
        Self { extents, bytes, cuts, spacing, blank_end, scratch, scratch_bytes }
    }

    fn add_file(&mut self, path: &Path, texts: &Texts, progress: Progress<'_>) -> Result<()> {
        let mut file = FlatText::new(texts.open(path).or_refuse()?, texts.options.split_sentences);
        let mut reported = 0;
        // The first chunk shows whether the file is plain text.
        let mut may_be_plain = !texts.options.skip_bad_lines;
        while let Some(chunk) = file.read().or_refuse()? {
            if std::mem::take(&mut may_be_plain)
                && chunk.stored_at == Some(0)
                && chunk.text.len() as u64 > PART_BYTES
                && self.add_plain(path, progress, &mut reported)?
            {
                break;
            }
            self.add(chunk, path)?;
            progress(file.bytes_read().saturating_sub(reported));
            reported = reported.max(file.bytes_read());
        }
        // Google's script would otherwise join this document to the first of the next file.
        if self.blank_end != self.bytes {
            self.add(Run { text: "\n", stored_at: None }, path)
        } else {
            Ok(())
        }
    }

    /// Looks through a file on all cores. It gives up, and returns false, where the file is not
    /// what a piece must hold.
    fn add_plain(&mut self, path: &Path, progress: Progress<'_>, done: &mut u64) -> Result<bool> {
        let failure = || cannot_read(path);
        let file = File::open(path).with_context(failure)?;
        let size = file.metadata().with_context(failure)?.len();
        let mut buffers = vec![Vec::new(); rayon::current_num_threads()];
        let blank_end = self.blank_end;
        while *done < size {
            let end = size.min(*done + PARTS * PART_BYTES);
            let starts: Vec<_> = (*done..end).step_by(PART_BYTES as usize).collect();
            let shares = starts.par_chunks(starts.len().div_ceil(buffers.len())).zip(&mut buffers);
            let found = shares.flat_map_iter(|(starts, buffer)| {
                let parts = starts.iter().map(|&start| start..end.min(start + PART_BYTES));
                parts.map(|part| blanks::in_part(&file, size, part, buffer))
            });
            let Some(found) = found.collect::<Option<Vec<_>>>() else {
                self.cuts.retain(|&cut| cut <= self.bytes);
                self.blank_end = blank_end;
                return Ok(false);
            };
            found.into_iter().flatten().for_each(|line| self.note_blank(line));
            progress(end - std::mem::replace(done, end));
        }
        self.add_extent(path, 0..size);
        let mut last = [0];
        file.read_exact_at(&mut last, size.saturating_sub(1)).with_context(failure)?;
        if last != *b"\n" {
            self.add_to_scratch("\n")?;
        }
        Ok(true)
    }

    fn add(&mut self, Run { text, stored_at }: Run<'_>, path: &Path) -> Result<()> {
        for_each_separator(text, |line, _| self.note_blank(line.start as u64..line.end as u64));
        let Some(offset) = stored_at else { return self.add_to_scratch(text) };
        self.add_extent(path, offset..offset + text.len() as u64);
        Ok(())
    }

    fn add_to_scratch(&mut self, text: &str) -> Result<()> {
        let path = self.scratch.path();
        self.scratch.as_file().write_all(text.as_bytes()).with_context(|| cannot_write(path))?;
        let start = self.scratch_bytes;
        self.scratch_bytes += text.len() as u64;
        self.add_extent(path, start..self.scratch_bytes);
        Ok(())
    }

    fn add_extent(&mut self, file: &Path, stored: Range<u64>) {
        let start = self.bytes;
        self.bytes += stored.end - stored.start;
        match self.extents.last_mut() {
            Some(last) if last.file == file && last.stored.end == stored.start => {
                last.stored.end = stored.end
            }
            _ => self.extents.push(Extent { start, file: file.into(), stored }),
        }
    }

    /// `line` counts from the end of the text so far.
    fn note_blank(&mut self, line: Range<u64>) {
        let start = self.bytes + line.start;
        let end = self.bytes + line.end;
        if std::mem::replace(&mut self.blank_end, end) != start {
            self.add_cut(end);
        }
    }

    fn add_cut(&mut self, place: u64) {
        if self.cuts.len() == MAX_CUTS {
            self.cuts = self.cuts.iter().copied().step_by(2).collect();
            self.spacing = place / MAX_CUTS as u64;
        }
        if self.cuts.last().is_none_or(|last| place - last >= self.spacing) {
            self.cuts.push(place);
        }
    }

    fn copy(&self, wanted: Range<u64>, target: &Path) -> Result<()> {
        let mut output = File::create(target)?;
        let first = self.extents.partition_point(|extent| extent.start <= wanted.start) - 1;
        for extent in self.extents[first..].iter().take_while(|next| next.start < wanted.end) {
            let Extent { start, file, stored } = extent;
            let from = stored.start + wanted.start.saturating_sub(*start);
            let length = stored.end.min(stored.start + wanted.end - start) - from;
            let mut input = File::open(file)?;
            input.seek(SeekFrom::Start(from))?;
            let copied = io::copy(&mut input.take(length), &mut output)?;
            ensure!(copied == length, "{} has shrunk since it was read", file.display());
        }
        Ok(())
    }
}

/// Where the pieces start and the last one ends. Each takes at least one document, and comes as
/// near as it can to an equal share of what is left.
fn balanced_bounds(cuts: &[u64], pieces: usize) -> Vec<u64> {
    let total = cuts[cuts.len() - 1];
    let mut bounds = vec![0];
    let mut next = 0;
    for left in (1..=pieces).rev() {
        let start = bounds[bounds.len() - 1];
        let ideal = start + (total - start) / left as u64;
        let allowed = &cuts[next..=cuts.len() - left];
        let after = allowed.partition_point(|&cut| cut < ideal).min(allowed.len() - 1);
        let before_is_nearer =
            after > 0 && ideal - allowed[after - 1] < allowed[after].abs_diff(ideal);
        next += after + usize::from(!before_is_nearer);
        bounds.push(cuts[next - 1]);
    }
    bounds
}

fn warn_if_uneven(bounds: &[u64]) {
    let sizes = bounds.array_windows().map(|[start, end]| end - start);
    let least = sizes.clone().min().unwrap_or(0);
    let most = sizes.max().unwrap_or(0);
    if most > least + least / 10 {
        tracing::warn!(
            "the pieces hold {least} to {most} bytes, since documents are never cut; \
             fewer shards would be more even"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::balanced_bounds;

    #[test]
    fn a_huge_document_leaves_no_piece_empty() {
        assert_eq!(balanced_bounds(&[10, 20, 30, 40, 50, 60], 3), [0, 20, 40, 60]);
        assert_eq!(balanced_bounds(&[1000, 1010, 1020, 1030, 1040], 3), [0, 1000, 1020, 1040]);
        assert_eq!(balanced_bounds(&[10, 20, 30, 1030], 3), [0, 20, 30, 1030]);
    }
}
