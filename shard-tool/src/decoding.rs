//! What `inspect` and `stats` share: reading records as tokens, and finding their tokenizer.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_corpus::Tokenizer;
use coord_job::{FeatureKind, OrRefuse};
use coord_records::{Manifest, VOCAB_FILE, example};

use crate::inputs::folder_of;

/// What is known of the shards in one folder.
#[derive(Clone, Default)]
pub struct Origin {
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// The length that token shards would be padded to.
    pub max_seq_length: Option<usize>,
}

/// The origin of each shard. Its tokenizer is `vocab_file`, or else the one that lies beside it.
pub fn origins(paths: &[impl AsRef<Path>], vocab_file: Option<&Path>) -> Result<Vec<Origin>> {
    let given = vocab_file.map(|path| Tokenizer::load(path, None)).transpose().or_refuse()?;
    let given = given.map(Arc::new);
    let mut origins = Vec::new();
    for run in paths.chunk_by(|a, b| folder_of(a.as_ref()) == folder_of(b.as_ref())) {
        let folder = folder_of(run[0].as_ref());
        // Records can be shown without either, so trouble with them stops nothing.
        let manifest = Manifest::load(folder).unwrap_or_else(warn).unwrap_or_default();
        let beside = || tokenizer_in(folder, &manifest).unwrap_or_else(warn).map(Arc::new);
        let max_seq_length = manifest.tokens.map(|format| format.max_seq_length);
        let origin = Origin { tokenizer: given.clone().or_else(beside), max_seq_length };
        origins.extend(std::iter::repeat_n(origin, run.len()));
    }
    Ok(origins)
}

fn warn<T>(error: anyhow::Error) -> Option<T> {
    tracing::warn!("{error:#}");
    None
}

fn tokenizer_in(folder: &Path, manifest: &Manifest) -> Result<Option<Tokenizer>> {
    if let Some(entry) = &manifest.tokenizer {
        return Tokenizer::of_shards(&entry.find_in(folder)?).map(Some);
    }
    let path = folder.join(VOCAB_FILE);
    path.is_file().then(|| Tokenizer::load(&path, None)).transpose()
}

/// A record of either kind.
pub struct Tokens {
    /// Without padding, as the model sees them.
    pub ids: Vec<u32>,
    /// The length as stored.
    pub slots: usize,
    /// Masked positions, each with its original token.
    pub masks: Vec<(usize, u32)>,
    pub next_is_random: Option<bool>,
}

impl Tokens {
    /// `None` if the record has no `input_ids`.
    pub fn of(payload: &[u8]) -> Result<Option<Self>> {
        const NAMES: [&str; 5] = [
            "input_ids",
            "input_mask",
            "masked_lm_positions",
            "masked_lm_ids",
            "next_sentence_labels",
        ];
        let (mut lists, mut weights): ([Option<Vec<i64>>; 5], _) = (Default::default(), None);
        for entry in example::features(payload) {
            match entry? {
                ("masked_lm_weights", list) if list.kind() == FeatureKind::Float => {
                    list.floats(weights.insert(Vec::new()))?;
                }
                (name, list) if list.kind() == FeatureKind::Int64 => {
                    let Some(place) = NAMES.iter().position(|&known| known == name) else {
                        continue;
                    };
                    list.int64s(lists[place].insert(Vec::new()))
                        .with_context(|| name.to_owned())?;
                }
                _ => {}
            }
        }
        let [Some(ids), present, positions, originals, label] = lists else { return Ok(None) };
        let length = present.map_or(ids.len(), |mask| mask.iter().filter(|&&on| on != 0).count());
        let id = |&id: &i64| u32::try_from(id).unwrap_or(u32::MAX);
        let masks = positions.iter().flatten().zip(originals.iter().flatten()).enumerate();
        // Without weights, position 0 stands for padding.
        let masks = masks.filter(|&(slot, (&position, _))| match &weights {
            Some(weights) => weights.get(slot).is_some_and(|&weight| weight != 0.0),
            None => position != 0,
        });
        Ok(Some(Self {
            ids: ids.iter().take(length).map(id).collect(),
            slots: ids.len(),
            masks: masks
                .map(|(_, (&position, original))| (position as usize, id(original)))
                .collect(),
            next_is_random: label.and_then(|label| Some(*label.first()? != 0)),
        }))
    }

    /// The ids before masking.
    pub fn originals(&self) -> Vec<u32> {
        let mut ids = self.ids.clone();
        for &(position, original) in &self.masks {
            ids.get_mut(position).into_iter().for_each(|id| *id = original);
        }
        ids
    }
}
