//! Tokenized documents in memory.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::sentences::{Sentences, Tokenizing};
use crate::text::{Borders, Texts, map_work};
use crate::{Progress, Settings, Statistics, Tokenizer};

/// No document and no sentence is empty.
pub struct Corpus {
    pub(crate) documents: Vec<Document>,
}

impl Corpus {
    /// Reads as Google's script does: only a blank line ends a document, the end of a file does not.
    pub fn read(
        texts: &Texts,
        tokenizer: &Tokenizer,
        settings: &Settings,
        progress: Progress<'_>,
    ) -> Result<(Self, Statistics)> {
        let (mut documents, mut open) = (Vec::new(), Document::default());
        let mut statistics = Statistics::default();
        let mut add = |line: Option<&[u32]>| match line {
            Some(tokens) => open.push(tokens),
            None if open.sentences() == 0 => {}
            None => documents.push(std::mem::take(&mut open)),
        };
        let consume = |batch: Vec<Sentences>| {
            for sentences in batch {
                statistics.note(&sentences);
                for line in sentences.iter() {
                    statistics.count(line, tokenizer, settings);
                    add(line);
                }
            }
            Ok(())
        };
        let tokenizing = Tokenizing { texts, tokenizer, settings, borders: Borders::Googles };
        map_work((texts, tokenizing.borders), 0, progress, |it| tokenizing.sentences(it), consume)?;
        add(None);
        ensure!(!documents.is_empty(), texts.no_text());
        Ok((Self { documents }, statistics))
    }
}

#[derive(Default)]
pub(crate) struct Document {
    tokens: Vec<u32>,
    sentence_ends: Vec<usize>,
}

impl Document {
    pub fn of(sentences: &[&[u32]]) -> Self {
        let mut end = 0;
        let ends = sentences.iter().map(|sentence| {
            end += sentence.len();
            end
        });
        Self { sentence_ends: ends.collect(), tokens: sentences.concat() }
    }

    fn push(&mut self, sentence: &[u32]) {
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
