//! `shard-tool split`: files to balanced pieces, in their order.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_corpus::text::{Chunks, strip};
use coord_corpus::{Progress, Tokenizer};
use coord_job::{BLOCK_RECORDS, BlockId, OrRefuse, refuse};
use coord_records::{Dataset, Manifest, ShardIndex, ShardWriter, records_in};
use rayon::prelude::*;

use crate::inputs::{is_shard, require_text};
use crate::output::{Kind, NewFolder, cannot_write, check_shard_count};
use crate::progress::with_bar;

/// Splits TFRecord files between records, or text between documents.
pub fn split(inputs: &[PathBuf], shards: usize, output_dir: &Path, overwrite: bool) -> Result<()> {
    check_shard_count(shards).or_refuse()?;
    let (mut records, mut text) = (None, None);
    for path in inputs {
        if is_shard(path).or_refuse()? { records = Some(path) } else { text = Some(path) }
    }
    if let (Some(records), Some(text)) = (records, text) {
        let (records, text) = (records.display(), text.display());
        refuse!("{records} is a TFRecord file and {text} is not; split one kind at a time");
    }
    let kind = if records.is_some() { Kind::Records } else { Kind::Text };
    if kind == Kind::Text {
        require_text(inputs)?;
    }
    let folder = NewFolder::begin(output_dir, kind, overwrite, inputs)?;
    match kind {
        Kind::Records => split_records(inputs, shards, &folder)?,
        Kind::Text => split_text(inputs, shards, folder.path())?,
    }
    folder.publish()
}

fn split_records(inputs: &[PathBuf], shards: usize, folder: &NewFolder) -> Result<()> {
    let dataset = Dataset::open(inputs)?;
    let counts: Vec<u64> = dataset.spec().shards.iter().map(|shard| shard.records).collect();
    let total: u64 = counts.iter().sum();
    if total < shards as u64 {
        refuse!("the input holds {total} records, too few for {shards} shards; ask for fewer");
    }
    let mut manifest = Manifest { tokens: dataset.token_format(), ..Manifest::default() };
    if let Some(tokenizer) = dataset.tokenizer() {
        manifest.tokenizer = Some(folder.add_tokenizer(&Tokenizer::of_shards(tokenizer)?)?);
    }
    let bound = |piece: usize| total * piece as u64 / shards as u64;
    manifest.shards = with_bar("splitting", total, |bar| {
        let write_piece = |piece| {
            let name = Kind::Records.shard_name(piece);
            let output = ShardWriter::create(&folder.path().join(&name))?;
            let wanted = bound(piece)..bound(piece + 1);
            Ok((name, copy_records(&dataset, &counts, wanted, output, bar)?))
        };
        (0..shards).into_par_iter().map(write_piece).collect::<Result<_>>()
    })?;
    manifest.save(folder.path())
}

/// Copies the records `wanted`, which are numbered across shards that hold `counts` records.
fn copy_records(
    dataset: &Dataset,
    counts: &[u64],
    wanted: Range<u64>,
    mut output: ShardWriter,
    progress: Progress<'_>,
) -> Result<ShardIndex> {
    let mut first = 0;
    for (shard, &count) in (0..).zip(counts) {
        let mut next = wanted.start.saturating_sub(first);
        let end = wanted.end.saturating_sub(first).min(count);
        while next < end {
            let block = BlockId { shard, block: (next / BLOCK_RECORDS) as u32 };
            let skipped = next % BLOCK_RECORDS;
            let taken = (BLOCK_RECORDS - skipped).min(end - next);
            let bytes = dataset.read_block(block)?;
            for payload in records_in(&bytes).skip(skipped as usize).take(taken as usize) {
                output.write(payload?)?;
            }
            next += taken;
            progress(taken);
        }
        first += count;
    }
    output.finish()
}

fn split_text(inputs: &[PathBuf], shards: usize, folder: &Path) -> Result<()> {
    let mut sizes = Vec::new();
    for_each_line(inputs, |document, line| {
        sizes.resize(document + 1, 0);
        sizes[document] += line.len() as u64;
        Ok(())
    })
    .or_refuse()?;
    if sizes.len() < shards {
        refuse!(
            "the text holds {} documents, too few for {shards} shards; \
             put a blank line between documents, or ask for fewer shards",
            sizes.len()
        );
    }
    let ends = balanced_ends(&sizes, shards);
    let mut piece = TextPiece::create(folder, 0)?;
    let mut last_document = 0;
    with_bar("splitting", sizes.len() as u64, |bar| {
        for_each_line(inputs, |document, line| {
            if document > last_document {
                last_document = document;
                bar(1);
                piece.write("\n")?;
                if document == ends[piece.index] && document < sizes.len() {
                    piece.sync()?;
                    piece = TextPiece::create(folder, piece.index + 1)?;
                }
            }
            piece.write(line)
        })
    })?;
    // Google's script would otherwise join this document to the first of the next file.
    piece.write("\n")?;
    piece.sync()
}

/// Visits each line that is not blank, with its ending and the number of its document.
fn for_each_line(
    inputs: &[PathBuf],
    mut visit: impl FnMut(usize, &str) -> Result<()>,
) -> Result<()> {
    let mut documents = 0;
    for path in inputs {
        let mut chunks = Chunks::open(path)?;
        let mut in_document = false;
        while let Some(text) = chunks.read()? {
            for line in text.split_inclusive('\n') {
                let is_blank = strip(line).is_empty();
                if !is_blank {
                    documents += usize::from(!in_document);
                    visit(documents - 1, line)?;
                }
                in_document = !is_blank;
            }
        }
    }
    Ok(())
}

/// Where each piece ends among the documents. Each takes at least one, and comes as near as it
/// can to an equal share of what is left.
fn balanced_ends(sizes: &[u64], pieces: usize) -> Vec<usize> {
    let (mut left, mut end) = (sizes.iter().sum::<u64>(), 0);
    let take_piece = |pieces_after: usize| {
        let share = left / (pieces_after as u64 + 1);
        let mut taken = 0;
        while end < sizes.len() - pieces_after && (taken == 0 || taken + sizes[end] / 2 <= share) {
            taken += sizes[end];
            end += 1;
        }
        left -= taken;
        end
    };
    (0..pieces).rev().map(take_piece).collect()
}

struct TextPiece {
    index: usize,
    path: PathBuf,
    output: BufWriter<File>,
}

impl TextPiece {
    fn create(folder: &Path, index: usize) -> Result<Self> {
        let path = folder.join(Kind::Text.shard_name(index));
        let file = File::create(&path).with_context(|| cannot_write(&path))?;
        Ok(Self { index, path, output: BufWriter::with_capacity(256 << 10, file) })
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.output.write_all(text.as_bytes()).with_context(|| cannot_write(&self.path))
    }

    fn sync(&mut self) -> Result<()> {
        (self.output.flush().and_then(|()| self.output.get_ref().sync_all()))
            .with_context(|| cannot_write(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::balanced_ends;

    #[test]
    fn a_huge_document_leaves_no_piece_empty() {
        assert_eq!(balanced_ends(&[10; 9], 3), [3, 6, 9]);
        assert_eq!(balanced_ends(&[1000, 10, 10, 10, 10], 3), [1, 3, 5]);
        assert_eq!(balanced_ends(&[10, 10, 10, 1000], 3), [2, 3, 4]);
    }
}
