//! WordPiece: each word becomes the longest pieces that the vocabulary has.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use crate::text::{map_chunks, strip};
use crate::vocabulary::{CONTINUATION, Vocabulary};
use crate::words::{WordSplitter, is_too_long};
use crate::{Progress, Statistics};

pub struct Tokenizer {
    vocabulary: Vocabulary,
    lower_case: bool,
    /// The pieces that continue a word, without their mark.
    continuations: FxHashMap<String, u32>,
    longest_piece: usize,
}

pub(crate) enum Event<'a> {
    Sentence(&'a [u32]),
    /// A blank line, or an end of a file that counts as one. The document may be empty.
    DocumentEnd,
}

/// The tokens of some lines, and where each line ends among them; `None` is a blank line.
#[derive(Default)]
struct Lines {
    tokens: Vec<u32>,
    ends: Vec<Option<u32>>,
}

impl Tokenizer {
    pub fn new(vocabulary: Vocabulary, lower_case: bool) -> Self {
        let tokens = vocabulary.tokens();
        let continuations = (tokens.iter().zip(0..))
            .filter_map(|(token, id)| Some((token.strip_prefix(CONTINUATION)?.to_owned(), id)))
            .collect();
        let longest_piece = tokens.iter().map(String::len).max().unwrap_or(0);
        Self { vocabulary, lower_case, continuations, longest_piece }
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub fn lower_case(&self) -> bool {
        self.lower_case
    }

    /// Tokenizes files on all cores and visits their sentences in order, ending with a
    /// [`Event::DocumentEnd`]. Lines without tokens vanish.
    pub(crate) fn read(
        &self,
        paths: &[PathBuf],
        files_end_documents: bool,
        progress: Progress<'_>,
        mut visit: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<Statistics> {
        let mut statistics = Statistics::default();
        let mut emit = |event: Event<'_>| {
            statistics.count(&event, self.vocabulary.unknown);
            visit(event)
        };
        let consume = |lines: Lines, starts_a_file: bool| {
            if starts_a_file && files_end_documents {
                emit(Event::DocumentEnd)?;
            }
            let mut start = 0;
            lines.ends.iter().try_for_each(|&end| {
                let Some(end) = end else { return emit(Event::DocumentEnd) };
                let sentence = std::mem::replace(&mut start, end as usize)..end as usize;
                emit(Event::Sentence(&lines.tokens[sentence]))
            })
        };
        map_chunks(paths, progress, |text| self.tokenize_lines(text), consume)?;
        emit(Event::DocumentEnd)?;
        ensure!(statistics.documents > 0, no_text(paths));
        Ok(statistics)
    }

    fn tokenize_lines(&self, text: &str) -> Lines {
        let mut splitter = WordSplitter::new(self.lower_case);
        let mut lines = Lines::default();
        for line in text.lines() {
            let start = lines.tokens.len();
            splitter.split(line, |word| self.push_word(word, &mut lines.tokens));
            if lines.tokens.len() > start {
                lines.ends.push(Some(lines.tokens.len() as u32));
            } else if strip(line).is_empty() {
                lines.ends.push(None);
            }
        }
        lines
    }

    fn push_word(&self, word: &str, tokens: &mut Vec<u32>) {
        let start = tokens.len();
        if is_too_long(word) || self.push_pieces(word, tokens).is_none() {
            tokens.truncate(start);
            tokens.push(self.vocabulary.unknown);
        }
    }

    fn push_pieces(&self, word: &str, tokens: &mut Vec<u32>) -> Option<()> {
        let mut rest = word;
        tokens.push(self.take_longest(&mut rest, |piece| self.vocabulary.id(piece))?);
        while !rest.is_empty() {
            let lookup = |piece: &str| self.continuations.get(piece).copied();
            tokens.push(self.take_longest(&mut rest, lookup)?);
        }
        Some(())
    }

    fn take_longest(&self, rest: &mut &str, lookup: impl Fn(&str) -> Option<u32>) -> Option<u32> {
        let mut lengths = (1..=rest.len().min(self.longest_piece)).rev();
        let (id, length) =
            lengths.find_map(|length| Some((lookup(rest.get(..length)?)?, length)))?;
        *rest = &rest[length..];
        Some(id)
    }
}

pub(crate) fn no_text(paths: &[PathBuf]) -> String {
    match paths {
        [path] => format!("{} holds no text", path.display()),
        _ => format!("none of the {} input files holds any text", paths.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokenizer() -> Tokenizer {
        let tokens = "[UNK] [CLS] [SEP] [MASK] un una ##ff ##able ##a a 中".split(' ');
        Tokenizer::new(Vocabulary::new(tokens.map(String::from).collect()).unwrap(), true)
    }

    #[test]
    fn takes_the_longest_piece_and_gives_up_on_the_whole_word() {
        let lines = tokenizer().tokenize_lines("Unaffable unaffé 中\n");
        assert_eq!(lines.tokens, [5, 6, 7, 0, 10]);
    }

    #[test]
    fn a_word_may_have_200_characters() {
        assert_eq!(tokenizer().tokenize_lines(&"a".repeat(200)).tokens.len(), 200);
        assert_eq!(tokenizer().tokenize_lines(&"a".repeat(201)).tokens, [0]);
    }

    #[test]
    fn a_line_without_tokens_is_not_a_blank_line() {
        let lines = tokenizer().tokenize_lines("a\n\u{200b}\na\n \u{1c}\u{3000}\na\n");
        assert_eq!(lines.ends, [Some(1), Some(2), None, Some(3)]);
    }
}
