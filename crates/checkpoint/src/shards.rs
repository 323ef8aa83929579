//! A model's weights as Hugging Face stores them: one safetensors file, or shards and their index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::read::{MAX_HEADER_BYTES, TensorFile};
use crate::{INDEX_FILE, WEIGHTS_FILE};

/// The longest name under which a worker takes a file.
const MAX_NAME_BYTES: usize = 128;

#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    #[serde(default)]
    pub metadata: serde_json::Value,
    /// The name of each tensor's shard.
    pub weight_map: BTreeMap<String, String>,
}

/// `number` counts from 1.
pub(crate) fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

/// Whether an export may keep its weights, or their index, under this name.
pub fn is_of_weights(name: &str) -> bool {
    let numbered = || {
        let numbers = name.strip_prefix("model-")?.strip_suffix(".safetensors")?;
        let (number, count) = numbers.split_once("-of-")?;
        Some(shard_name(number.parse().ok()?, count.parse().ok()?))
    };
    name == WEIGHTS_FILE || name == INDEX_FILE || numbered().is_some_and(|it| it == name)
}

/// The file at which `transformers` starts to read the weights in `folder`.
pub fn weights_in(folder: &Path) -> Option<PathBuf> {
    [WEIGHTS_FILE, INDEX_FILE].into_iter().map(|name| folder.join(name)).find(|it| it.is_file())
}

/// The safetensors files that `path` stands for: the shards of an [`INDEX_FILE`], or else itself.
pub fn shards_of(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.ends_with(INDEX_FILE) {
        return Ok(vec![path.into()]);
    }
    let read = || {
        let text = BufReader::new(File::open(path)?.take(MAX_HEADER_BYTES));
        let index: Index = serde_json::from_reader(text)?;
        let names: BTreeSet<_> = index.weight_map.into_values().collect();
        ensure!(!names.is_empty(), "it lists no tensor");
        for name in &names {
            ensure!(is_plain(name), "{name:?} is not a plain name for a safetensors file");
        }
        Ok(names.iter().map(|name| path.with_file_name(name)).collect())
    };
    read().with_context(|| format!("cannot read the index {}", path.display()))
}

fn is_plain(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.ends_with(".safetensors")
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The tensors of one file or of all shards, which are read when they are asked for.
pub struct Shards {
    files: Vec<TensorFile>,
    /// Each tensor's place in `files`.
    places: BTreeMap<String, usize>,
}

impl Shards {
    /// `path` is a safetensors file, or an [`INDEX_FILE`].
    pub fn open(path: &Path) -> Result<Self> {
        let files = shards_of(path)?.into_iter().map(|path| TensorFile::open(&path));
        let files = files.collect::<Result<Vec<_>>>()?;
        let mut places = BTreeMap::new();
        for (place, file) in files.iter().enumerate() {
            for name in file.names() {
                let is_new = places.insert(name.clone(), place).is_none();
                ensure!(is_new, "the shards of {} hold two tensors named {name}", path.display());
            }
        }
        Ok(Self { files, places })
    }

    /// In the order in which the tensors are stored.
    pub fn names(&self) -> Vec<String> {
        self.files.iter().flat_map(TensorFile::names).collect()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.files[*self.places.get(name)?].shape(name)
    }

    /// As [`TensorFile::read_part`].
    pub fn read_part(
        &mut self,
        name: &str,
        shape: &[usize],
        start: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let place = self.places.get(name).with_context(|| format!("there is no tensor {name}"))?;
        self.files[*place].read_part(name, shape, start, values)
    }
}
