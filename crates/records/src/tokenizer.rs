//! What a manifest says of the tokenizer that lies beside its shards.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

pub const VOCAB_FILE: &str = "vocab.txt";

/// Which file holds a tokenizer's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenizerKind {
    #[default]
    WordPiece,
    /// Version 2 of the manifest named it for the only model that it could hold.
    #[serde(alias = "byte_level_bpe")]
    Json,
    IdsAndMerges,
}

impl TokenizerKind {
    pub const fn file_name(self) -> &'static str {
        match self {
            Self::WordPiece => VOCAB_FILE,
            Self::Json => "tokenizer.json",
            Self::IdsAndMerges => "vocab.json",
        }
    }
}

/// The tokenizer that made the records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TokenizerEntry {
    pub kind: TokenizerKind,
    pub vocab_checksum: u64,
    pub lower_case: bool,
    /// Present where it differs from `lower_case`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strip_accents: Option<bool>,
    /// The checksums of its other files, by name.
    pub files: BTreeMap<String, u64>,
    /// What the configuration of its model said of it.
    pub model_config: Map<String, Value>,
    /// The same for tokenizers that give the same ids, whichever files they come from.
    pub fingerprint: Option<u64>,
}

/// The tokenizer that shards were made with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenizerInfo {
    pub vocab_file: PathBuf,
    pub entry: TokenizerEntry,
}

impl TokenizerEntry {
    pub fn of_files<'a>(
        kind: TokenizerKind,
        files: impl Iterator<Item = (&'a str, &'a [u8])>,
        lower_case: bool,
    ) -> Self {
        let mut files: BTreeMap<_, _> =
            files.map(|(name, it)| (name.into(), checksum(it))).collect();
        let vocab_checksum = files.remove(kind.file_name()).unwrap_or_default();
        Self { kind, vocab_checksum, lower_case, files, ..Self::default() }
    }

    /// Whether their shards can be trained on together.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let main_file = |it: &Self| (it.kind, it.vocab_checksum, it.lower_case, it.strip_accents);
        match (self.fingerprint, other.fingerprint) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => main_file(self) == main_file(other),
        }
    }

    /// The tokenizer in the shards' folder, once it is seen to be this one.
    pub fn find_in(&self, folder: &Path) -> Result<TokenizerInfo> {
        let others = self.files.iter().map(|(name, sum)| (name.as_str(), *sum));
        for (name, sum) in [(self.kind.file_name(), self.vocab_checksum)].into_iter().chain(others)
        {
            let path = folder.join(name);
            let name = path.display();
            ensure!(path.exists(), "{name}, the shards' vocabulary, is missing; copy it there");
            ensure!(
                checksum(&fs::read(&path).with_context(|| format!("cannot read {name}"))?) == sum,
                "{name} is not the vocabulary that the shards were made with; restore it, or create the shards again"
            );
        }
        Ok(TokenizerInfo { vocab_file: folder.join(self.kind.file_name()), entry: self.clone() })
    }
}

/// A file that an editor saved with a BOM or CRLF is still the same file.
fn checksum(contents: &[u8]) -> u64 {
    let text = coord_os::text::decode_lossy(contents);
    xxh3_64(text.trim_end().replace("\r\n", "\n").as_bytes())
}
