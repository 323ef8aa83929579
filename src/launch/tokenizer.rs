//! The job's tokenizer, which the flags, the first weights and the shards may each speak of.
//! Wherever two of them do, they must agree: ids mean nothing under another vocabulary.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_records::Dataset;
use coord_shard_tool::Tokenizer as Loaded;
use serde_json::Value;

use super::model::ModelSource;
use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

const CONFIG_FILE: &str = "tokenizer_config.json";

pub struct Vocabulary {
    pub path: PathBuf,
    pub tokens: Vec<String>,
}

pub struct Tokenizer {
    pub vocabulary: Option<Vocabulary>,
    loaded: Option<Loaded>,
    /// Whether text is lower-cased, and what says so.
    casing: Option<(bool, String)>,
}

impl Tokenizer {
    /// From the flags, or else from the `--init_checkpoint` folder.
    pub fn named(flags: &LaunchFlags, model: &ModelSource) -> Result<Self> {
        let casing = match (flags.do_lower_case, model.beside_weights(CONFIG_FILE)) {
            (Some(lower_case), _) => Some((lower_case, "the flag".into())),
            (None, Some(path)) => casing_in(&path)?,
            (None, None) => None,
        };
        let lower_case = casing.as_ref().map(|(lower_case, _)| *lower_case);
        if let Some(path) = &flags.vocab_file {
            return Ok(Self::new(path, Loaded::load(path, lower_case)?, casing));
        }
        match Loaded::FILE_NAMES.iter().find_map(|name| model.beside_weights(name)) {
            Some(path) => {
                let folder = path.parent().unwrap_or(&path);
                Ok(Self::new(&path, Loaded::load(folder, lower_case)?, casing))
            }
            None => Ok(Self { vocabulary: None, loaded: None, casing }),
        }
    }

    fn new(path: &Path, loaded: Loaded, casing: Option<(bool, String)>) -> Self {
        let vocabulary = Vocabulary { path: path.into(), tokens: loaded.tokens().to_vec() };
        Self { vocabulary: Some(vocabulary), loaded: Some(loaded), casing }
    }

    /// The tokenizer itself, if anything has named one yet.
    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.as_ref()
    }

    pub fn lower_case(&self) -> bool {
        let named = self.casing.as_ref().is_none_or(|(lower_case, _)| *lower_case);
        self.loaded().map_or(named, Loaded::lower_case)
    }

    /// Takes on what the shards say that they were made with.
    pub fn reconcile(self, dataset: &Dataset) -> Result<Self> {
        let Some(made_with) = dataset.tokenizer() else { return Ok(self) };
        let (own, lower_case) = (Loaded::of_shards(made_with)?, made_with.lower_case);
        if let Some(named) = self.vocabulary.filter(|named| named.tokens != own.tokens()) {
            bail!(
                "the shards were made with {}, which differs from {}. Make them again with that vocabulary, or pass theirs as --vocab_file",
                made_with.vocab_file.display(),
                named.path.display()
            );
        }
        if let Some((named, source)) = self.casing {
            ensure!(
                named == lower_case,
                "the shards were made with --do_lower_case={lower_case}, but {source} says {named}. Make them again, or pass --do_lower_case={lower_case}"
            );
        }
        Ok(Self::new(&made_with.vocab_file, own, Some((lower_case, "the manifest".into()))))
    }

    /// What Hugging Face needs beside a model in order to load its tokenizer.
    pub fn files(&self, positions: usize) -> Vec<(String, Vec<u8>)> {
        self.loaded().map(|loaded| loaded.export_files(positions)).unwrap_or_default()
    }
}

fn casing_in(path: &Path) -> Result<Option<(bool, String)>> {
    let config: Value = serde_json::from_str(&small_file::read_text(path)?)
        .with_context(|| format!("{} is not JSON", path.display()))?;
    Ok(config["do_lower_case"].as_bool().map(|lower_case| (lower_case, path.display().to_string())))
}
