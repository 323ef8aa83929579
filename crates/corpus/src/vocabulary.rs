//! `vocab.txt`: one token a line, whose number from zero is its id.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use crate::text::{Chunks, strip};

/// What marks a piece that continues a word.
pub const CONTINUATION: &str = "##";
pub const MAX_TOKENS: usize = 1 << 22;

pub struct Vocabulary {
    tokens: Vec<String>,
    /// A repeated token has the id of its last line, as in Google's repository.
    ids: FxHashMap<String, u32>,
    /// The id of each distinct token, in the order of their first lines.
    pub(crate) distinct: Vec<u32>,
    pub(crate) unknown: u32,
    pub(crate) start: u32,
    pub(crate) separator: u32,
    pub(crate) mask: u32,
}

impl Vocabulary {
    pub fn read(path: &Path) -> Result<Self> {
        let mut chunks = Chunks::open(path)?;
        let mut tokens = Vec::new();
        while let Some(text) = chunks.read()? {
            // Google's Chinese vocabulary has a line that holds only U+2028.
            let token = |line| if strip(line).is_empty() { line } else { strip(line) };
            tokens.extend(text.lines().map(|line| token(line).to_owned()));
            ensure!(
                tokens.len() <= MAX_TOKENS,
                "{} has over {MAX_TOKENS} lines, too many for a vocabulary",
                path.display()
            );
        }
        let is_blank = |token: &String| token.trim_ascii().is_empty();
        while tokens.pop_if(|token| is_blank(token)).is_some() {}
        let first_blank = tokens.iter().position(is_blank);
        let vocabulary = Self::new(tokens).with_context(|| path.display().to_string())?;
        if let Some(index) = first_blank {
            tracing::warn!(
                "{}: line {} is blank, and takes up an id as any line does",
                path.display(),
                index + 1
            );
        }
        Ok(vocabulary)
    }

    pub(crate) fn new(tokens: Vec<String>) -> Result<Self> {
        let mut ids = FxHashMap::default();
        let mut first_lines = Vec::new();
        for (id, token) in (0..).zip(&tokens) {
            if ids.insert(strip(token).to_owned(), id).is_none() {
                first_lines.push(strip(token));
            }
        }
        let special = |token: &str| {
            ids.get(token).copied().with_context(|| {
                format!(
                    "the vocabulary has no line `{token}`; give a WordPiece vocab.txt, \
                     one token a line, or make one with `shard-tool vocab`"
                )
            })
        };
        Ok(Self {
            distinct: first_lines.into_iter().map(|token| ids[token]).collect(),
            unknown: special("[UNK]")?,
            start: special("[CLS]")?,
            separator: special("[SEP]")?,
            mask: special("[MASK]")?,
            tokens,
            ids,
        })
    }

    /// The tokens by id.
    pub fn tokens(&self) -> &[String] {
        &self.tokens
    }

    /// The contents of `vocab.txt`.
    pub fn to_text(&self) -> String {
        self.tokens.join("\n") + "\n"
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.ids.get(token).copied()
    }

    pub(crate) fn continues_a_word(&self, id: u32) -> bool {
        self.tokens[id as usize].starts_with(CONTINUATION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vocabulary> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, text)?;
        Vocabulary::read(file.path())
    }

    #[test]
    fn a_file_from_windows_has_the_same_ids() {
        let vocabulary = read("\u{feff}[UNK]\r\n[CLS] \r\n[SEP]\r\n[MASK]\r\n\r\n").unwrap();
        assert_eq!(vocabulary.tokens(), ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]);
    }

    #[test]
    fn a_repeated_token_keeps_its_last_id() {
        let vocabulary = read("[UNK]\na\n[CLS]\n[SEP]\n[MASK]\na\nb").unwrap();
        assert_eq!((vocabulary.id("a"), vocabulary.id("b")), (Some(5), Some(6)));
        assert_eq!(vocabulary.distinct, [0, 5, 2, 3, 4, 6]);
    }

    #[test]
    fn a_missing_special_token_is_named() {
        let error = read("[UNK]\n[CLS]\n[SEP]\n").err().unwrap();
        assert!(format!("{error:#}").contains("no line `[MASK]`"));
    }
}
