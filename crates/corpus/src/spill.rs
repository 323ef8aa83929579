//! Tokenized documents in a scratch file, so that a corpus need not fit in memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::Tokenizer;
use crate::corpus::Document;
use crate::lines::Event;
use crate::{Progress, Settings, Statistics};

/// A longer document is cut between sentences, so that a text without blank lines streams too.
const MAX_DOCUMENT_WORDS: u64 = 1 << 16;
const WORD_BYTES: u64 = size_of::<u32>() as u64;

/// A record keeps only what fits of a sentence. A line that would lose over half of itself that
/// way is taken as many sentences, of a quarter of a record each.
fn sentence_length(line: usize, settings: &Settings) -> usize {
    let record = settings.max_seq_length;
    if line > 2 * record { record / 4 } else { line }.max(1)
}

/// The file is a run of 32-bit words: each sentence's length, then its tokens.
pub struct Spill {
    file: File,
    /// Where each document starts, in words, and where the last one ends.
    bounds: Vec<u64>,
}

impl Spill {
    /// Tokenizes `paths` into the empty file `scratch`. The end of a file ends a document.
    pub fn write(
        paths: &[PathBuf],
        tokenizer: &Tokenizer,
        settings: &Settings,
        scratch: File,
        progress: Progress<'_>,
    ) -> Result<(Self, Statistics)> {
        const CANNOT_WRITE: &str = "cannot write to the output folder";
        let mut output = BufWriter::with_capacity(1 << 20, scratch);
        let (mut bounds, mut start, mut end) = (vec![0], 0, 0);
        let statistics = tokenizer.read(paths, true, progress, |event| {
            let Event::Sentence(line) = event else {
                if end > start {
                    bounds.push(end);
                    start = end;
                }
                return Ok(());
            };
            for tokens in line.chunks(sentence_length(line.len(), settings)) {
                (std::iter::once(&(tokens.len() as u32)).chain(tokens))
                    .try_for_each(|word| output.write_all(&word.to_le_bytes()))
                    .context(CANNOT_WRITE)?;
                end += 1 + tokens.len() as u64;
                if end - start >= MAX_DOCUMENT_WORDS {
                    bounds.push(end);
                    start = end;
                }
            }
            Ok(())
        })?;
        let file = output.into_inner().context(CANNOT_WRITE)?;
        Ok((Self { file, bounds }, statistics))
    }

    pub fn documents(&self) -> usize {
        self.bounds.len() - 1
    }

    /// A document's tokens plus its sentences.
    pub(crate) fn words(&self, document: usize) -> u64 {
        self.bounds[document + 1] - self.bounds[document]
    }

    pub(crate) fn load(&self, index: usize) -> Result<Document> {
        let mut bytes = vec![0; (self.words(index) * WORD_BYTES) as usize];
        (self.file.read_exact_at(&mut bytes, self.bounds[index] * WORD_BYTES))
            .context("cannot read back the scratch file in the output folder")?;
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let (mut rest, mut document) = (&words[..], Document::default());
        while let Some((&length, after)) = rest.split_first() {
            document.push(&after[..length as usize]);
            rest = &after[length as usize..];
        }
        Ok(document)
    }
}
