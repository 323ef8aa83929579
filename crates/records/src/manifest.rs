//! `manifest.json`: the indexes of the shards in a folder, and how they were made.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::TokenFormat;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::index::ShardIndex;
use crate::writer::cannot_write;

pub const MANIFEST_FILE: &str = "manifest.json";
pub const VOCAB_FILE: &str = "vocab.txt";

const FORMAT: &str = "coord-shards";
const VERSION: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub tokenizer: Option<TokenizerEntry>,
    /// Present for token shards; `None` stands for records that are masked and padded.
    #[serde(default)]
    pub tokens: Option<TokenFormat>,
    /// The flags that made the records, for people to read.
    pub settings: BTreeMap<String, serde_json::Value>,
    /// By file name.
    pub shards: BTreeMap<String, ShardIndex>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenizerKind {
    #[default]
    WordPiece,
    ByteLevelBpe,
}

impl TokenizerKind {
    /// The file beside the shards that holds such a tokenizer.
    pub const fn file_name(self) -> &'static str {
        match self {
            Self::WordPiece => VOCAB_FILE,
            Self::ByteLevelBpe => "tokenizer.json",
        }
    }
}

/// The tokenizer that made the records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenizerEntry {
    #[serde(default)]
    pub kind: TokenizerKind,
    vocab_checksum: u64,
    pub lower_case: bool,
    /// Present where it differs from `lower_case`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strip_accents: Option<bool>,
}

/// The tokenizer that shards were made with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenizerInfo {
    pub vocab_file: PathBuf,
    pub lower_case: bool,
    pub strip_accents: Option<bool>,
}

impl TokenizerEntry {
    pub fn new(vocab_file: &Path, lower_case: bool) -> Result<Self> {
        let text = coord_os::text::read(vocab_file)
            .with_context(|| format!("cannot read {}", vocab_file.display()))?;
        Ok(Self::of_text(&text, lower_case))
    }

    /// The entry for a vocabulary with these contents.
    pub fn of_text(text: &str, lower_case: bool) -> Self {
        // A vocabulary that an editor saved with CRLF is still the same vocabulary.
        let plain = text.trim_end().replace("\r\n", "\n");
        let vocab_checksum = xxh3_64(plain.as_bytes());
        Self { kind: TokenizerKind::WordPiece, vocab_checksum, lower_case, strip_accents: None }
    }

    /// The tokenizer in the shards' folder, once it is seen to be this one.
    pub fn find_in(&self, folder: &Path) -> Result<TokenizerInfo> {
        let Self { lower_case, strip_accents, .. } = *self;
        let vocab_file = folder.join(self.kind.file_name());
        let name = vocab_file.display();
        ensure!(vocab_file.exists(), "{name}, the shards' vocabulary, is missing; copy it there");
        ensure!(
            Self::new(&vocab_file, lower_case)?.vocab_checksum == self.vocab_checksum,
            "{name} is not the vocabulary that the shards were made with; restore it, or create the shards again"
        );
        Ok(TokenizerInfo { vocab_file, lower_case, strip_accents })
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Serialize)]
struct Stored<'a> {
    #[serde(flatten)]
    header: Header,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

impl Manifest {
    /// The folder's manifest, or `None` if it has none or another program's file of that name.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST_FILE);
        match fs::read(&path) {
            Ok(json) => Self::parse(&coord_os::text::decode_lossy(&json)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
        .with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(json: &str) -> Result<Option<Self>> {
        const DAMAGED: &str = "the manifest is damaged; restore it, or delete it to do without";
        let version = match serde_json::from_str::<Header>(json) {
            Ok(header) if header.format == FORMAT => header.version,
            Err(error) if !error.is_data() => bail!("{DAMAGED} ({error})"),
            _ => return Ok(None),
        };
        ensure!(
            version <= VERSION,
            "it has format version {version}, and this program reads up to {VERSION}; upgrade it"
        );
        let manifest: Self = serde_json::from_str(json).context(DAMAGED)?;
        ensure!(manifest.shards.values().all(ShardIndex::is_consistent), DAMAGED);
        Ok(Some(manifest))
    }

    /// Writes the manifest of a folder that is not yet in use.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let header = Header { format: FORMAT.into(), version: VERSION };
        let mut json = serde_json::to_vec(&Stored { header, manifest: self })?;
        json.push(b'\n');
        let path = folder.join(MANIFEST_FILE);
        fs::write(&path, json).with_context(|| cannot_write(&path))
    }

    /// The index of the shard at `path`, if its name is listed, or was before `gzip` added to it.
    pub fn index_of(&self, path: &Path) -> Option<&ShardIndex> {
        let name = path.file_name()?.to_str()?;
        self.shards.get(name).or_else(|| self.shards.get(name.strip_suffix(".gz")?))
    }

    /// The listed shards that are not in `folder`.
    pub fn missing_from(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        let is_missing =
            |path: &PathBuf| !path.exists() && !path.with_added_extension("gz").exists();
        self.shards.keys().map(move |name| folder.join(name)).filter(is_missing)
    }
}
