//! The features of Google's pre-training records, and whether a job's shards suit a model.

use anyhow::Result;
use coord_job::{FeatureKind, refuse};

use super::Config;
use crate::Features;

pub(super) const IDS: &str = "input_ids";
pub(super) const MASK: &str = "input_mask";
pub(super) const SEGMENTS: &str = "segment_ids";
pub(super) const POSITIONS: &str = "masked_lm_positions";
pub(super) const LABELS: &str = "masked_lm_ids";
pub(super) const WEIGHTS: &str = "masked_lm_weights";
pub(super) const NEXT_SENTENCE: &str = "next_sentence_labels";
pub(super) const NAMES: [&str; 7] =
    [IDS, MASK, SEGMENTS, POSITIONS, LABELS, WEIGHTS, NEXT_SENTENCE];

const REMAKE: &str = "make the shards again with `shard-tool create`";

/// The most that one record holds.
#[derive(Clone, Copy, Default)]
pub(super) struct RecordShape {
    pub tokens: usize,
    pub predictions: usize,
}

impl RecordShape {
    pub fn of(features: &Features) -> Self {
        let longest = |name| features.get(name).map_or(0, |feature| feature.max_length as usize);
        Self { tokens: longest(IDS), predictions: longest(POSITIONS) }
    }
}

pub(super) fn check(config: &Config, features: &Features) -> Result<()> {
    check_kinds(features)?;
    check_lengths(config, features)?;
    check_values(config, features)
}

fn check_kinds(features: &Features) -> Result<()> {
    let missing: Vec<_> = NAMES.into_iter().filter(|name| !features.contains_key(*name)).collect();
    if !missing.is_empty() {
        refuse!(
            "the records lack {}, which BERT needs (all of them hold {:?}); {REMAKE}",
            missing.join(", "),
            features.keys()
        );
    }
    for name in NAMES {
        let found = features[name].kind;
        let needed = if name == WEIGHTS { FeatureKind::Float } else { FeatureKind::Int64 };
        if found != needed {
            refuse!("the records hold {name} as {found:?}, and BERT needs {needed:?}; {REMAKE}");
        }
    }
    Ok(())
}

fn check_lengths(config: &Config, features: &Features) -> Result<()> {
    let (tokens, positions) = (features[IDS].max_length, config.max_position_embeddings);
    if tokens > positions as u64 {
        refuse!(
            "the records are {tokens} tokens long, and the model has {positions} positions; raise \
             max_position_embeddings in --bert_config_file, or {REMAKE} and --max_seq_length \
             {positions}"
        );
    }
    if features[IDS].min_length == 0 {
        refuse!("a record has 0 values in {IDS}, and BERT needs at least 1; {REMAKE}");
    }
    let lengths = |name: &str| match (features[name].min_length, features[name].max_length) {
        (shortest, longest) if shortest == longest => longest.to_string(),
        (shortest, longest) => format!("{shortest} to {longest}"),
    };
    for (name, like) in [(MASK, IDS), (SEGMENTS, IDS), (LABELS, POSITIONS), (WEIGHTS, POSITIONS)] {
        let (found, needed) = (lengths(name), lengths(like));
        if found != needed {
            refuse!("the records hold {found} values in {name} but {needed} in {like}; {REMAKE}");
        }
    }
    let labels = lengths(NEXT_SENTENCE);
    if labels != "1" {
        refuse!("the records hold {labels} values in {NEXT_SENTENCE}, and BERT needs 1; {REMAKE}");
    }
    Ok(())
}

fn check_values(config: &Config, features: &Features) -> Result<()> {
    for name in NAMES {
        let least = features[name].min_value;
        if least < 0 {
            refuse!("the records hold {least} in {name}, and the least allowed is 0; {REMAKE}");
        }
    }
    let largest = |name: &str| features[name].max_value as u64;
    let (token, words) = (largest(IDS).max(largest(LABELS)), config.vocab_size);
    if token >= words as u64 {
        refuse!(
            "the records hold token id {token}, beyond the model's vocabulary of {words}; give \
             --vocab_file the vocabulary that made the shards, or raise vocab_size in \
             --bert_config_file to at least {}",
            token + 1
        );
    }
    let (segment, segments) = (largest(SEGMENTS), config.type_vocab_size);
    if segment >= segments as u64 {
        refuse!(
            "the records hold {segment} in {SEGMENTS}, and the model has {segments} segments; \
             raise type_vocab_size in --bert_config_file to at least {}",
            segment + 1
        );
    }
    let last_position = features[IDS].max_length - 1;
    for (name, most) in [(POSITIONS, last_position), (MASK, 1), (NEXT_SENTENCE, 1)] {
        let found = largest(name);
        if found > most {
            refuse!("the records hold {found} in {name}, and the most allowed is {most}; {REMAKE}");
        }
    }
    Ok(())
}
