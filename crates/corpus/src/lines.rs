//! Tokenizes files on all cores, line by line.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::text::{map_chunks, strip};
use crate::{Progress, Statistics, Tokenizer};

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
            statistics.count(&event, self.specials().unknown.unwrap_or(u32::MAX));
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
        let mut encoder = self.encoder();
        let mut lines = Lines::default();
        for line in text.lines() {
            let start = lines.tokens.len();
            encoder.push(line, &mut lines.tokens);
            if lines.tokens.len() > start {
                lines.ends.push(Some(lines.tokens.len() as u32));
            } else if strip(line).is_empty() {
                lines.ends.push(None);
            }
        }
        lines
    }
}

pub(crate) fn no_text(paths: &[PathBuf]) -> String {
    match paths {
        [path] => format!("{} holds no text", path.display()),
        _ => format!("none of the {} input files holds any text", paths.len()),
    }
}
