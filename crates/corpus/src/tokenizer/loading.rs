//! Opens the tokenizer that a user names, and keeps one beside shards.

use std::path::Path;

use anyhow::{Context, Result, bail};
use coord_records::{Manifest, TokenizerEntry, TokenizerInfo};

use super::Tokenizer;
use super::files::{self, Files, NEEDS_CONVERTING};
use super::pipeline::Casing;
use super::steps::Steps;
use crate::text::strip;

impl Tokenizer {
    /// A model's folder has a tokenizer if it holds one of these.
    pub const FILE_NAMES: [&str; 7] = [
        files::JSON,
        files::LINES,
        files::IDS,
        files::DICTIONARY,
        "tokenizer.model",
        "sentencepiece.bpe.model",
        "spiece.model",
    ];

    /// Reads a model's folder, a folder of shards, or a `vocab.txt`, `dict.txt`, `tokenizer.json`
    /// or `vocab.json`. A model's file stands for all of that model's. `lower_case` overrules them.
    pub fn load(path: &Path, lower_case: Option<bool>) -> Result<Self> {
        let casing = Casing { lower_case, strip_accents: None };
        if path.is_dir() {
            return Self::in_folder(path, casing);
        }
        let folder = path.parent().unwrap_or(path);
        if path.ends_with(files::MERGES) {
            return Self::load(&folder.join(files::IDS), lower_case);
        }
        if !(path.is_file() && Files::has_companions(path)) {
            return Self::new(Files::alone(path)?, casing);
        }
        let Some(kind) = Files::KINDS.into_iter().find(|it| path.ends_with(it.file_name())) else {
            return Self::in_folder(folder, casing);
        };
        let mut files = Files::in_folder(folder)?;
        if files.kind() != Some(kind) {
            let whole = Self::new(files.clone(), casing)?;
            if whole.starts_with(&Steps::read(&files, kind)?.1) {
                return Ok(whole);
            }
            // The user has edited the file that they name.
            files.prefer(kind);
        }
        Self::new(files, casing)
    }

    fn in_folder(folder: &Path, casing: Casing) -> Result<Self> {
        if let Ok(Some(Manifest { tokenizer: Some(entry), .. })) = Manifest::load(folder) {
            let mut info = entry.find_in(folder)?;
            info.entry.lower_case = casing.lower_case.unwrap_or(entry.lower_case);
            return Self::of_shards(&info);
        }
        let files = Files::in_folder(folder)?;
        if files.kind().is_none() {
            if let Some(name) = files.contents.keys().find(|name| name.ends_with(".model")) {
                bail!("{} {NEEDS_CONVERTING}", files.shown(name));
            }
            let [json, lines, ids, ..] = Self::FILE_NAMES;
            bail!("{} holds no {lines}, {json} or {ids}", folder.display());
        }
        Self::new(files, casing)
    }

    /// Reads `text` as the contents of a file at `path`.
    pub fn parse(text: &str, path: &Path, lower_case: Option<bool>) -> Result<Self> {
        Self::new(Files::parse(text.into(), path)?, Casing { lower_case, strip_accents: None })
    }

    /// Whether these are its first tokens.
    pub fn starts_with(&self, tokens: &[String]) -> bool {
        let is_same = |(ours, theirs): (&String, &String)| strip(ours) == strip(theirs);
        tokens.len() <= self.size() && self.tokens().iter().zip(tokens).all(is_same)
    }

    /// The files that it was read from.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.paths.values().map(AsRef::as_ref)
    }

    /// What the user calls the file that holds its tokens.
    pub fn name(&self) -> String {
        self.files.shown(self.kind.file_name())
    }

    /// The tokenizer that lies beside shards.
    pub fn of_shards(TokenizerInfo { vocab_file, entry }: &TokenizerInfo) -> Result<Self> {
        let folder = vocab_file.parent().context("the shards lie in no folder")?;
        let is_listed =
            |name: &str| name == entry.kind.file_name() || entry.files.contains_key(name);
        let mut files = Files::among(folder, is_listed)?;
        files.model_config.clone_from(&entry.model_config);
        let (lower_case, strip_accents) = (Some(entry.lower_case), entry.strip_accents);
        Self::new(files, Casing { lower_case, strip_accents })
    }

    /// The files that lie beside shards, by name.
    pub fn stored_files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.files.contents.iter().map(|(name, contents)| (*name, &contents[..]))
    }

    /// What the manifest of those shards says of them.
    pub fn entry(&self) -> TokenizerEntry {
        let steps = &self.pipeline.steps;
        TokenizerEntry {
            strip_accents: Some(steps.strips_accents()).filter(|&it| it != steps.lower_cases()),
            model_config: self.files.model_config.clone(),
            fingerprint: Some(self.fingerprint()),
            ..TokenizerEntry::of_files(self.kind, self.stored_files(), self.lower_case())
        }
    }
}
