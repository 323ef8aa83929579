//! The ranges of the features of many records, which must all hold the same features.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use coord_job::{FeatureKind, FeatureSummary};

use crate::example::{self, Feature};

pub type Features = BTreeMap<String, FeatureSummary>;

const SAME_FEATURES: &str = "all records must hold the same features";

/// Widens `total` to cover `more`, which describes later records.
pub fn merge(total: &mut Features, more: &Features) -> Result<()> {
    if total.is_empty() {
        total.clone_from(more);
    }
    check_none_lacking(total, |name| more.contains_key(name))?;
    more.iter().try_for_each(|(name, summary)| widen(total, name, summary))
}

fn check_none_lacking(total: &Features, holds: impl Fn(&str) -> bool) -> Result<()> {
    if let Some(name) = total.keys().find(|name| !holds(name)) {
        bail!("the record lacks the feature `{name}`, which earlier ones have; {SAME_FEATURES}");
    }
    Ok(())
}

fn widen(features: &mut Features, name: &str, more: &FeatureSummary) -> Result<()> {
    let Some(total) = features.get_mut(name) else {
        bail!("the record has the feature `{name}`, which earlier ones lack; {SAME_FEATURES}");
    };
    ensure!(
        total.kind == more.kind,
        "the feature `{name}` is {:?} here and {:?} in earlier records; {SAME_FEATURES}",
        more.kind,
        total.kind
    );
    // The zeros that stand for the range of no values must not count as values.
    if total.max_length == 0 {
        (total.min_value, total.max_value) = (more.min_value, more.max_value);
    } else if more.max_length > 0 {
        total.min_value = total.min_value.min(more.min_value);
        total.max_value = total.max_value.max(more.max_value);
    }
    total.min_length = total.min_length.min(more.min_length);
    total.max_length = total.max_length.max(more.max_length);
    Ok(())
}

#[derive(Default)]
pub struct Summarizer<'a> {
    pub features: Features,
    names: Vec<&'a str>,
    int64s: Vec<i64>,
    floats: Vec<f32>,
}

/// Far above any training record, and low enough for the search for repeated names.
const MAX_FEATURES: usize = 4096;

impl<'a> Summarizer<'a> {
    pub fn add(&mut self, payload: &'a [u8]) -> Result<()> {
        let is_first = self.features.is_empty();
        self.names.clear();
        for entry in example::features(payload) {
            let (name, feature) = entry?;
            ensure!(!self.names.contains(&name), "the record holds the feature `{name}` twice");
            ensure!(self.names.len() < MAX_FEATURES, "the record has over {MAX_FEATURES} features");
            self.names.push(name);
            let summary = self.measure(feature).with_context(|| format!("feature `{name}`"))?;
            if is_first {
                self.features.insert(name.to_owned(), summary);
            } else {
                widen(&mut self.features, name, &summary)?;
            }
        }
        ensure!(!self.names.is_empty(), "the record holds no features");
        if self.names.len() < self.features.len() {
            check_none_lacking(&self.features, |name| self.names.contains(&name))?;
        }
        Ok(())
    }

    fn measure(&mut self, feature: Feature<'_>) -> Result<FeatureSummary> {
        self.int64s.clear();
        let kind = feature.kind();
        let length = match kind {
            FeatureKind::Bytes => feature.byte_strings()?.len(),
            FeatureKind::Float => feature.floats(&mut self.floats).map(|()| self.floats.len())?,
            FeatureKind::Int64 => feature.int64s(&mut self.int64s).map(|()| self.int64s.len())?,
        } as u64;
        let first = self.int64s.first().copied().unwrap_or(0);
        let (mut min_value, mut max_value) = (first, first);
        for &value in &self.int64s {
            (min_value, max_value) = (min_value.min(value), max_value.max(value));
        }
        Ok(FeatureSummary { kind, min_length: length, max_length: length, min_value, max_value })
    }
}
