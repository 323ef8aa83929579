//! The very records of Google's script: one random stream, and everything in memory.

use std::ops::Range;

use anyhow::Result;
use coord_job::refuse;
use coord_records::{Batch, prefetch};
use rayon::prelude::*;

use super::masked::Masker;
use super::pairs::{Pair, for_each_pair};
use crate::document::Document;
use crate::random::{MersenneTwister, Random};
use crate::text::Borders;
use crate::{Progress, Source, Statistics};

/// About how many numbers are encoded in one task, and how many tasks' records are written at once.
const TASK_NUMBERS: usize = 1 << 15;
const TASKS: usize = 32;

pub struct GooglesOrder<'a> {
    source: Source<'a>,
    /// No document and no sentence is empty.
    documents: Vec<Document>,
    pub statistics: Statistics,
}

impl<'a> GooglesOrder<'a> {
    /// Only a blank line ends a document, the end of a file does not. Every error is a `Refusal`.
    pub fn read(source: Source<'a>, progress: Progress<'_>) -> Result<Self> {
        let mut documents = Vec::new();
        let mut open = Document::default();
        let mut statistics = Statistics::default();
        let mut add = |line: Option<&[u32]>| match line {
            Some(tokens) => open.push(tokens),
            None if open.sentences() == 0 => {}
            None => documents.push(std::mem::take(&mut open)),
        };
        source.tokenize(Borders::Googles, 0, progress, |batch| {
            for sentences in batch {
                statistics.note(&sentences);
                for line in sentences.iter() {
                    statistics.count(line, source);
                    add(line);
                }
            }
            Ok(())
        })?;
        add(None);
        if documents.is_empty() {
            refuse!("{}", source.texts.no_text());
        }
        Ok(Self { source, documents, statistics })
    }

    /// Gives `write` the records in batches, and returns their number. `progress` counts documents,
    /// once for each pass.
    pub fn make(
        self,
        progress: Progress<'_>,
        mut write: impl FnMut(&[Batch]) -> Result<()> + Send,
    ) -> Result<usize> {
        let Self { source: Source { tokenizer, settings, .. }, mut documents, .. } = self;
        let mut random = MersenneTwister::new(settings.random_seed);
        random.shuffle(&mut documents);
        let mut masker = Masker::new(tokenizer, settings);
        let mut masks = Vec::new();
        let mut examples: Vec<(Pair<'_>, Range<usize>)> = Vec::new();
        for _ in 0..settings.dupe_factor {
            for index in 0..documents.len() {
                for_each_pair(&documents, index, settings, &mut random, |pair, random| {
                    let start = masks.len();
                    masker.choose(pair, random, &mut masks);
                    examples.push((pair, start..masks.len()));
                });
                progress(1);
            }
        }
        random.shuffle(&mut examples);

        let task =
            TASK_NUMBERS.div_ceil(settings.max_seq_length + settings.max_predictions_per_seq);
        let [mut encoded, mut next] = [(); 2].map(|()| [(); TASKS].map(|()| Batch::default()));
        // Each round is written while the next is encoded.
        for round in examples.chunks(task * TASKS).chain([&[][..]]) {
            next.iter_mut().for_each(Batch::clear);
            let encode = |(examples, batch): (&[(Pair<'_>, Range<usize>)], &mut Batch)| {
                let mut masker = Masker::new(tokenizer, settings);
                // Shuffled examples lie all over the memory.
                let mut ahead = examples.iter().skip(3);
                for (pair, own) in examples {
                    if let Some((pair, own)) = ahead.next() {
                        [pair.first, pair.second].into_iter().for_each(prefetch);
                        prefetch(&masks[own.clone()]);
                    }
                    masker.encode(*pair, &masks[own.clone()], batch);
                }
            };
            let (written, ()) = rayon::join(
                || write(&encoded),
                || round.par_chunks(task).zip(&mut next).for_each(encode),
            );
            written?;
            std::mem::swap(&mut encoded, &mut next);
        }
        Ok(examples.len())
    }
}
