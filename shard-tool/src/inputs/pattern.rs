//! What the user typed, and the files and folders that it matches.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_corpus::text::{STANDARD_INPUT, is_stream};
use glob::MatchOptions;

use super::metadata::{is_job_folder, megatron_index, megatron_tokens};
use super::walk::files_below;

/// A file, a folder or a glob.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub text: String,
    pub matches: Vec<PathBuf>,
}

impl Pattern {
    /// Each word is a pattern, or a list of them with commas.
    pub fn all(words: &[String]) -> Result<Vec<Self>> {
        if let Some(glob) = Self::expanded_by_shell(words) {
            return Ok(vec![glob]);
        }
        let texts = words.iter().flat_map(|list| match Path::new(list).exists() {
            true => vec![list.as_str()],
            false => list.split(',').map(str::trim).filter(|text| !text.is_empty()).collect(),
        });
        let mut patterns = texts.map(Self::new).collect::<Result<Vec<_>>>()?;
        ensure!(!patterns.is_empty(), "no input file was given");
        let tokens: BTreeSet<_> = patterns.iter().flat_map(|it| it.matches.clone()).collect();
        let is_second_half =
            |it: &Self| megatron_tokens(Path::new(&it.text)).is_some_and(|it| tokens.contains(&it));
        patterns.retain(|pattern| !is_second_half(pattern));
        Ok(patterns)
    }

    pub fn literal(text: &str) -> Self {
        Self { text: text.into(), matches: vec![text.into()] }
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
        ensure!(!matches.is_empty(), "no file matches `{text}`; check the path");
        matches.sort();
        Ok(Self { text: text.into(), matches })
    }

    /// A glob without quotes arrives as its matches, and must mean what it does within them.
    fn expanded_by_shell(words: &[String]) -> Option<Self> {
        let parts: Vec<Vec<_>> = words.iter().map(|word| word.split('/').collect()).collect();
        let depth = parts.first().filter(|_| words.len() > 1)?.len();
        let level = |level: usize| {
            let names = parts.iter().map(|it| (it.len() == depth).then(|| it[level]));
            names.collect::<Option<Vec<_>>>().map(|names| narrowest_glob(&names))
        };
        let text = (0..depth).map(level).collect::<Option<Vec<_>>>()?.join("/");
        let glob = Self::new(&text).ok().filter(|_| !text.contains(','))?;

        let given: Vec<_> = words.iter().map(PathBuf::from).collect();
        let sorted = |paths: &[PathBuf]| {
            let mut paths: Vec<_> = paths.iter().flat_map(std::path::absolute).collect();
            paths.sort();
            paths
        };
        let is_same = sorted(&given) == sorted(&glob.matches);
        // The shell's order stands, since it decides the records.
        (is_same && !given.iter().any(|it| is_stream(it)))
            .then_some(Self { matches: given, ..glob })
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
            false => vec![megatron_tokens(path).unwrap_or_else(|| path.clone())],
        });
        files.collect()
    }
}

/// What all `names` start and end with, around one `*`.
fn narrowest_glob(names: &[&str]) -> String {
    let (first, escape) = (names[0], glob::Pattern::escape);
    let cuts = || first.char_indices().map(|(at, _)| at).chain([first.len()]);
    if names.iter().all(|name| *name == first) {
        return escape(first);
    }
    let start = cuts().rfind(|&at| names.iter().all(|name| name.starts_with(&first[..at])));
    let start = start.unwrap_or_default();
    let is_shared = |end: &&str| names.iter().all(|name| name[start..].ends_with(end));
    let end = cuts().filter(|&at| at >= start).map(|at| &first[at..]).find(is_shared);
    format!("{}*{}", escape(&first[..start]), escape(end.unwrap_or_default()))
}
