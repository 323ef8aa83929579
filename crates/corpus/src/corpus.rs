//! Tokenized documents in memory.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;

use crate::Tokenizer;
use crate::lines::Event;
use crate::{Progress, Statistics};

/// No document and no sentence is empty.
pub struct Corpus {
    pub(crate) documents: Vec<Document>,
}

impl Corpus {
    /// Reads as Google's script does: only a blank line ends a document, the end of a file does not.
    pub fn read(
        paths: &[PathBuf],
        tokenizer: &Tokenizer,
        progress: Progress<'_>,
    ) -> Result<(Self, Statistics)> {
        let (mut documents, mut open) = (Vec::new(), Document::default());
        let statistics = tokenizer.read(paths, false, progress, |event| {
            match event {
                Event::Sentence(tokens) => open.push(tokens),
                Event::DocumentEnd if open.sentences() == 0 => {}
                Event::DocumentEnd => documents.push(std::mem::take(&mut open)),
            }
            Ok(())
        })?;
        Ok((Self { documents }, statistics))
    }
}

#[derive(Default)]
pub(crate) struct Document {
    tokens: Vec<u32>,
    sentence_ends: Vec<usize>,
}

impl Document {
    pub fn push(&mut self, sentence: &[u32]) {
        self.tokens.extend_from_slice(sentence);
        self.sentence_ends.push(self.tokens.len());
    }

    pub fn sentences(&self) -> usize {
        self.sentence_ends.len()
    }

    /// The tokens of a run of one or more sentences.
    pub fn tokens(&self, sentences: Range<usize>) -> &[u32] {
        &self.tokens[self.start_of(sentences.start)..self.sentence_ends[sentences.end - 1]]
    }

    /// The shortest run from sentence `first` that holds `target` tokens, or else all the rest.
    pub fn gather(&self, first: usize, target: usize) -> Range<usize> {
        let enough = self.start_of(first) + target;
        let too_short = self.sentence_ends[first..].iter().take_while(|&&end| end < enough).count();
        first..self.sentences().min(first + too_short + 1)
    }

    fn start_of(&self, sentence: usize) -> usize {
        sentence.checked_sub(1).map_or(0, |previous| self.sentence_ends[previous])
    }
}
