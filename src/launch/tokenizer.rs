//! The job's tokenizer, which the flags, the first weights and the shards may each speak of.
//! Wherever two of them do, they must agree: ids mean nothing under another vocabulary.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_records::{Dataset, VOCAB_FILE};
use coord_shard_tool::read_vocabulary;
use serde_json::{Value, json};

use super::model::ModelSource;
use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

const CONFIG_FILE: &str = "tokenizer_config.json";
/// Hugging Face saves this in place of `vocab.txt`.
const JSON_FILE: &str = "tokenizer.json";

pub struct Vocabulary {
    pub path: PathBuf,
    pub tokens: Vec<String>,
}

impl Vocabulary {
    fn read(path: &Path) -> Result<Self> {
        let is_json = path.extension().is_some_and(|extension| extension == "json");
        let tokens = if is_json { read_json_tokens(path)? } else { read_vocabulary(path)? };
        Ok(Self { path: path.into(), tokens })
    }

    /// As `vocab.txt`.
    pub fn to_text(&self) -> String {
        self.tokens.join("\n") + "\n"
    }
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&small_file::read_text(path)?)
        .with_context(|| format!("{} is not JSON", path.display()))
}

fn read_json_tokens(path: &Path) -> Result<Vec<String>> {
    let model = &read_json(path)?["model"];
    let tokens = || {
        let ids = model["vocab"].as_object().filter(|_| {
            model["type"] == "WordPiece" || model["continuing_subword_prefix"] == "##"
        })?;
        let by_id: BTreeMap<u64, String> = ids
            .iter()
            .map(|(token, id)| Some((id.as_u64()?, token.clone())))
            .collect::<Option<_>>()?;
        let is_dense = by_id.keys().copied().eq(0..ids.len() as u64);
        (is_dense && by_id.values().all(|token| !token.contains(['\n', '\r'])))
            .then(|| by_id.into_values().collect())
    };
    tokens().with_context(|| {
        format!(
            "{} holds no WordPiece vocabulary with ids from 0. Give a vocab.txt as --vocab_file",
            path.display()
        )
    })
}

pub struct Tokenizer {
    pub vocabulary: Option<Vocabulary>,
    /// Whether text is lower-cased, and what says so.
    casing: Option<(bool, String)>,
}

impl Tokenizer {
    /// From the flags, or else from the `--init_checkpoint` folder.
    pub fn named(flags: &LaunchFlags, model: &ModelSource) -> Result<Self> {
        let vocab_file = flags
            .vocab_file
            .clone()
            .or_else(|| [VOCAB_FILE, JSON_FILE].iter().find_map(|name| model.beside_weights(name)));
        let casing = match (flags.do_lower_case, model.beside_weights(CONFIG_FILE)) {
            (Some(lower_case), _) => Some((lower_case, "the flag".into())),
            (None, Some(path)) => read_json(&path)?["do_lower_case"]
                .as_bool()
                .map(|lower_case| (lower_case, path.display().to_string())),
            (None, None) => None,
        };
        Ok(Self { vocabulary: vocab_file.as_deref().map(Vocabulary::read).transpose()?, casing })
    }

    pub fn lower_case(&self) -> bool {
        self.casing.as_ref().is_none_or(|(lower_case, _)| *lower_case)
    }

    /// Takes on what the shards say that they were made with.
    pub fn reconcile(self, dataset: &Dataset) -> Result<Self> {
        let Some(made_with) = dataset.tokenizer() else { return Ok(self) };
        let (own, lower_case) = (Vocabulary::read(&made_with.vocab_file)?, made_with.lower_case);
        if let Some(named) = self.vocabulary.filter(|named| named.tokens != own.tokens) {
            bail!(
                "the shards were made with {}, which differs from {}. Make them again with that vocabulary, or pass theirs as --vocab_file",
                own.path.display(),
                named.path.display()
            );
        }
        if let Some((named, source)) = self.casing {
            ensure!(
                named == lower_case,
                "the shards were made with --do_lower_case={lower_case}, but {source} says {named}. Make them again, or pass --do_lower_case={lower_case}"
            );
        }
        Ok(Self { vocabulary: Some(own), casing: Some((lower_case, "the manifest".into())) })
    }

    /// What Hugging Face needs beside a model in order to load its tokenizer.
    pub fn files(&self, positions: usize) -> Vec<(String, Vec<u8>)> {
        let Some(vocabulary) = &self.vocabulary else { return vec![] };
        let config = json!({
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": self.lower_case(),
            "model_max_length": positions,
        });
        vec![
            (VOCAB_FILE.into(), vocabulary.to_text().into()),
            (CONFIG_FILE.into(), format!("{config:#}").into()),
        ]
    }
}
