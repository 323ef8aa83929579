//! What the user typed, and the files and folders that it matches.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_corpus::text::STANDARD_INPUT;
use glob::MatchOptions;

use super::metadata::{input_for, is_job_folder, megatron_index, megatron_tokens};
use super::tree::files_below;

/// A file, a folder or a glob.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub text: String,
    pub matches: Vec<PathBuf>,
    /// A file or folder that is one of several words, as a shell makes of a glob without quotes.
    pub is_word: bool,
}

impl Pattern {
    /// Each word is a pattern, or a list of them with commas.
    pub fn all(words: &[String]) -> Result<Vec<Self>> {
        let mut patterns = Vec::new();
        for word in words {
            let texts = match Path::new(word).exists() {
                true => vec![word.as_str()],
                false => word.split(',').map(str::trim).filter(|text| !text.is_empty()).collect(),
            };
            for text in &texts {
                let pattern = Self::new(text)?;
                let is_word = words.len() > 1 && texts.len() == 1 && pattern.is_literal();
                patterns.push(Self { is_word, ..pattern });
            }
        }
        ensure!(!patterns.is_empty(), "no input file was given");
        let tokens: BTreeSet<_> = patterns.iter().flat_map(|it| it.matches.clone()).collect();
        let is_second_half =
            |it: &Self| megatron_tokens(Path::new(&it.text)).is_some_and(|it| tokens.contains(&it));
        patterns.retain(|pattern| !is_second_half(pattern));
        Ok(patterns)
    }

    pub fn literal(text: &str) -> Self {
        Self { text: text.into(), matches: vec![text.into()], is_word: false }
    }

    fn new(text: &str) -> Result<Self> {
        let as_prefix = PathBuf::from(format!("{text}.bin"));
        if text == STANDARD_INPUT || Path::new(text).exists() {
            return Ok(Self::literal(text));
        } else if megatron_index(&as_prefix).is_some() && as_prefix.exists() {
            return Ok(Self::literal(&as_prefix.to_string_lossy()));
        }
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut matches = glob::glob_with(text, options)
            .with_context(|| format!("`{text}` is neither a file nor a valid pattern"))?
            .collect::<Result<Vec<_>, _>>()?;
        ensure!(
            !matches.is_empty() || !text.starts_with("s3://"),
            "`{text}` is in a bucket, and this command reads only local files. Download it first"
        );
        ensure!(!matches.is_empty(), "no file matches `{text}`; check the path");
        matches.sort();
        Ok(Self { text: text.into(), matches, is_word: false })
    }

    /// Whether it names one file or folder, and is no glob.
    pub(super) fn is_literal(&self) -> bool {
        self.matches == [Path::new(&self.text)]
    }

    /// The part before the first wildcard.
    pub(super) fn base(&self) -> &Path {
        let is_plain = |path: &&Path| !path.to_string_lossy().contains(['*', '?', '[']);
        let text = Path::new(&self.text);
        match text.ancestors().find(|path| path.exists() || is_plain(path)) {
            Some(base) if base != "" => base,
            _ => Path::new("."),
        }
    }

    /// All that any release may have read of it.
    pub fn every_file(&self) -> Vec<PathBuf> {
        let files = self.matches.iter().flat_map(|path| match path.is_dir() {
            true => files_below(path, &is_job_folder).unwrap_or_default(),
            false => vec![input_for(path)],
        });
        files.collect()
    }
}
