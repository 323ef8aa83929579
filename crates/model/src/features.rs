//! The features of the records, and whether a job's shards suit its task and model.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use coord_job::{FeatureKind, FeatureSummary, refuse};

/// The features that every record of a job holds, by name.
pub type Features = BTreeMap<String, FeatureSummary>;

pub const IDS: &str = "input_ids";
pub const MASK: &str = "input_mask";
pub const SEGMENTS: &str = "segment_ids";
pub const POSITIONS: &str = "masked_lm_positions";
pub const LABELS: &str = "masked_lm_ids";
pub const WEIGHTS: &str = "masked_lm_weights";
pub const NEXT_SENTENCE: &str = "next_sentence_labels";
pub const WORD_STARTS: &str = "word_starts";

pub const REMAKE: &str = "make the shards again with `shard-tool create`";

/// Stands for records of which only the lengths are known, which is all that bears on memory.
pub fn features_of_length(tokens: usize, predictions: usize) -> Features {
    let summary = |length: usize| FeatureSummary {
        kind: FeatureKind::Int64,
        min_length: length as u64,
        max_length: length as u64,
        min_value: 0,
        max_value: 0,
    };
    [(IDS.into(), summary(tokens)), (POSITIONS.into(), summary(predictions))].into()
}

/// The most tokens in a record.
pub fn record_tokens(features: &Features) -> usize {
    longest(features, IDS)
}

pub fn longest(features: &Features, name: &str) -> usize {
    features.get(name).map_or(0, |feature| feature.max_length as usize)
}

#[inline]
pub fn below(name: &str, value: i64, limit: usize) -> Result<u32> {
    ensure!((0..limit as i64).contains(&value), "{name} holds {value}, outside 0 to {}", limit - 1);
    Ok(value as u32)
}

/// [`below`] for many values, which it looks at one by one only if one is wrong.
pub fn all_below(name: &str, values: &[u32], limit: usize) -> Result<()> {
    let least_wrong = u32::try_from(limit).unwrap_or(u32::MAX);
    if values.iter().map(|&value| u32::from(value >= least_wrong)).sum::<u32>() > 0 {
        values.iter().try_for_each(|&value| below(name, value.into(), limit).map(drop))?;
    }
    Ok(())
}

pub fn check_masked_records(features: &Features) -> Result<()> {
    check_kinds(features, &[MASK, SEGMENTS, POSITIONS, LABELS, WEIGHTS, NEXT_SENTENCE])?;
    for (name, like) in [(MASK, IDS), (LABELS, POSITIONS), (WEIGHTS, POSITIONS)] {
        check_as_long(features, name, like)?;
    }
    check_at_most(features, POSITIONS, longest(features, IDS) as i64 - 1)?;
    check_at_most(features, MASK, 1)?;
    check_pairs(features)
}

pub fn check_token_shards(features: &Features, pairs: bool, whole_word: bool) -> Result<()> {
    if features.contains_key(POSITIONS) {
        refuse!("its masks are stored, and those of the job's other shards are not; give one kind");
    }
    if whole_word {
        check_kinds(features, &[WORD_STARTS])?;
        check_as_long(features, WORD_STARTS, IDS)?;
    }
    if pairs { check_pairs(features) } else { Ok(()) }
}

fn check_pairs(features: &Features) -> Result<()> {
    check_kinds(features, &[SEGMENTS, NEXT_SENTENCE])?;
    check_as_long(features, SEGMENTS, IDS)?;
    let labels = lengths(features, NEXT_SENTENCE);
    if labels != "1" {
        refuse!("the records hold {labels} values in {NEXT_SENTENCE}, and BERT needs 1; {REMAKE}");
    }
    check_at_most(features, NEXT_SENTENCE, 1)
}

/// Each feature must be there, of its kind, and never negative.
pub fn check_kinds(features: &Features, names: &[&str]) -> Result<()> {
    let missing: Vec<_> = names.iter().copied().filter(|it| !features.contains_key(*it)).collect();
    if !missing.is_empty() {
        refuse!(
            "the records lack {}, which the task needs (all of them hold {:?}); {REMAKE}, and keep \
             their manifest beside them",
            missing.join(", "),
            features.keys()
        );
    }
    for &name in names {
        let FeatureSummary { kind: found, min_value: least, .. } = features[name];
        let needed = if name == WEIGHTS { FeatureKind::Float } else { FeatureKind::Int64 };
        if found != needed {
            refuse!(
                "the records hold {name} as {found:?}, and the task needs {needed:?}; {REMAKE}"
            );
        }
        if least < 0 {
            refuse!("the records hold {least} in {name}, and the least allowed is 0; {REMAKE}");
        }
    }
    Ok(())
}

fn lengths(features: &Features, name: &str) -> String {
    match (features[name].min_length, features[name].max_length) {
        (shortest, longest) if shortest == longest => longest.to_string(),
        (shortest, longest) => format!("{shortest} to {longest}"),
    }
}

fn check_as_long(features: &Features, name: &str, like: &str) -> Result<()> {
    let found = lengths(features, name);
    let needed = lengths(features, like);
    if found != needed {
        refuse!("the records hold {found} values in {name} but {needed} in {like}; {REMAKE}");
    }
    Ok(())
}

fn check_at_most(features: &Features, name: &str, most: i64) -> Result<()> {
    let found = features[name].max_value;
    if found > most {
        refuse!("the records hold {found} in {name}, and the most allowed is {most}; {REMAKE}");
    }
    Ok(())
}
