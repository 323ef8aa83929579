//! The ranges of the features of many records, which must all hold the same features.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coord_job::{FeatureKind, FeatureSummary};

use crate::example::{self, Feature};
use crate::familiar::Familiar;
use crate::reader::place;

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

/// The features of some files together.
pub fn of_files<'a>(files: impl Iterator<Item = (&'a Path, &'a Features)>) -> Result<Features> {
    let (mut total, mut first) = (Features::new(), None);
    for (path, features) in files {
        let first = *first.get_or_insert(path);
        merge(&mut total, features)
            .with_context(|| format!("{}: unlike {}", place(path, 0), first.display()))?;
    }
    Ok(total)
}

#[derive(Default)]
pub struct Summarizer {
    features: Features,
    familiar: Familiar,
    int64s: Vec<i64>,
    floats: Vec<f32>,
}

/// Far above any training record, and low enough for the search for repeated names.
const MAX_FEATURES: usize = 4096;

impl Summarizer {
    /// Goes on from earlier records with these features.
    pub fn after(features: &Features) -> Self {
        let mut summarizer = Self { features: features.clone(), ..Self::default() };
        summarizer.familiar.learn(features);
        summarizer
    }

    pub fn features(&self) -> &Features {
        &self.features
    }

    pub fn add(&mut self, payload: &[u8]) -> Result<()> {
        if !self.familiar.vouches_for(payload) {
            self.decode(payload)?;
            self.familiar.learn(&self.features);
        }
        Ok(())
    }

    fn decode(&mut self, payload: &[u8]) -> Result<()> {
        let (is_first, mut names) = (self.features.is_empty(), Vec::new());
        for entry in example::features(payload) {
            let (name, feature) = entry?;
            ensure!(!names.contains(&name), "the record holds the feature `{name}` twice");
            ensure!(names.len() < MAX_FEATURES, "the record has over {MAX_FEATURES} features");
            names.push(name);
            let summary = self.measure(feature).with_context(|| format!("feature `{name}`"))?;
            if is_first {
                self.features.insert(name.to_owned(), summary);
            } else {
                widen(&mut self.features, name, &summary)?;
            }
        }
        ensure!(!names.is_empty(), "the record holds no features");
        if names.len() < self.features.len() {
            check_none_lacking(&self.features, |name| names.contains(&name))?;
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::example::Builder;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn the_quick_test_vouches_only_for_what_decoding_accepts_unchanged(
            ids in prop::collection::vec(0..40_000u32, 0..40),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..3),
        ) {
            let mut builder = Builder::new();
            builder.ids("a", &ids, 8).floats("b", &[1.0]).flags("c", 1..2, 3);
            let (mut payload, mut summarizer) = (builder.finish(), Summarizer::default());
            summarizer.add(&payload).unwrap();
            prop_assert!(summarizer.familiar.vouches_for(&payload));
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut payload) = *byte);
            if summarizer.familiar.vouches_for(&payload) {
                let before = summarizer.features.clone();
                prop_assert!(summarizer.decode(&payload).is_ok() && summarizer.features == before);
            }
        }
    }
}
