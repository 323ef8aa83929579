//! `manifest.json`: the indexes of the shards in a folder, and how they were made.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::TokenFormat;
use coord_os::files::{cannot_read, cannot_write};
use serde::{Deserialize, Serialize};

use crate::index::ShardIndex;
use crate::tokenizer::TokenizerEntry;

pub const MANIFEST_FILE: &str = "manifest.json";

const FORMAT: &str = "coord-shards";
/// Version 3 keeps all of a tokenizer's files.
const VERSION: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub tokenizer: Option<TokenizerEntry>,
    /// Present for token shards; `None` stands for records that are masked and padded.
    pub tokens: Option<TokenFormat>,
    /// The flags that made the records, for people to read.
    pub settings: BTreeMap<String, serde_json::Value>,
    /// By file name.
    pub shards: BTreeMap<String, ShardIndex>,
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
        .with_context(|| cannot_read(&path))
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
        self.missing(|name| folder.join(name).exists()).map(|name| folder.join(name))
    }

    /// Likewise by name, where `is_there` knows the folder.
    pub fn missing(&self, is_there: impl Fn(&str) -> bool) -> impl Iterator<Item = &String> {
        self.shards.keys().filter(move |name| !is_there(name) && !is_there(&format!("{name}.gz")))
    }
}
