//! A record as it is stored, and the example that a task makes of it.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use coord_job::random::derive;
use coord_records::example::{self, Feature};

use crate::features::{IDS, below};

/// One `tf.train.Example` of the job's shards, and the random numbers that go with it.
pub struct Record<'a> {
    bytes: &'a [u8],
    /// Found when the first is asked for.
    features: OnceCell<Vec<(&'a str, Feature<'a>)>>,
    key: u64,
    draws: u64,
}

impl<'a> Record<'a> {
    pub(crate) fn new(bytes: &'a [u8], key: u64) -> Self {
        Self { bytes, features: OnceCell::new(), key, draws: 0 }
    }

    /// The feature `input_ids`.
    pub fn tokens(&self) -> Result<Vec<u32>> {
        self.indices(IDS)
    }

    /// Any feature of 64-bit integers.
    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        self.decode(name, Feature::int64s)
    }

    /// A random number from 0 to `count − 1`, or 0 if `count` is 0. In training it depends on the
    /// seed, the step and the record's place in the batch; in evaluation, on the record alone.
    pub fn random_below(&mut self, count: usize) -> usize {
        ((u128::from(self.draw()) * count as u128) >> u64::BITS) as usize
    }

    /// At least 0 and below 1.
    pub(crate) fn random_fraction(&mut self) -> f64 {
        (self.draw() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Any feature whose integers fit 32 bits without a sign.
    pub(crate) fn indices(&self, name: &str) -> Result<Vec<u32>> {
        self.decode(name, Feature::uint32s).or_else(|_| {
            // The slow way says what is wrong.
            let index = |value| below(name, value, u32::MAX as usize + 1);
            self.integers(name)?.into_iter().map(index).collect()
        })
    }

    pub(crate) fn floats(&self, name: &str) -> Result<Vec<f32>> {
        self.decode(name, Feature::floats)
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        derive(self.key, self.draws - 1)
    }

    fn decode<T>(
        &self,
        name: &str,
        read: fn(&Feature<'a>, &mut Vec<T>) -> Result<()>,
    ) -> Result<Vec<T>> {
        // Of two features with one name, the last counts.
        let found = self.features()?.iter().rfind(|(stored, _)| *stored == name);
        let (_, feature) = found.with_context(|| format!("it lacks {name}"))?;
        let mut values = Vec::new();
        read(feature, &mut values).with_context(|| format!("cannot decode {name}"))?;
        Ok(values)
    }

    fn features(&self) -> Result<&[(&'a str, Feature<'a>)]> {
        if let Some(features) = self.features.get() {
            return Ok(features);
        }
        let mut features = Vec::with_capacity(8);
        for entry in example::features(self.bytes) {
            features.push(entry?);
        }
        Ok(self.features.get_or_init(|| features))
    }
}

/// Lists of one length. Kept apart, they are checked and copied in vectors.
#[derive(Default)]
pub(crate) struct Tokens {
    pub ids: Vec<u32>,
    pub segments: Vec<u32>,
    /// Ascending within a record.
    pub positions: Vec<u32>,
}

impl Tokens {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.segments.clear();
        self.positions.clear();
    }

    /// Appends tokens of segment 0, at the positions from `first` on.
    pub fn extend(&mut self, ids: &[u32], first: usize) {
        self.ids.extend_from_slice(ids);
        self.segments.resize(self.ids.len(), 0);
        self.positions.extend(first as u32..(first + ids.len()) as u32);
    }

    pub fn append(&mut self, other: &Self) {
        self.ids.extend_from_slice(&other.ids);
        self.segments.extend_from_slice(&other.segments);
        self.positions.extend_from_slice(&other.positions);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Prediction {
    /// The index of the token that makes it.
    pub token: usize,
    pub label: u32,
    pub weight: f32,
}

/// What a model reads of one record, and what it is to predict. It may hold as many tokens as the
/// longest record of the shards, and as many predictions.
#[derive(Default)]
pub struct Example {
    pub(crate) tokens: Tokens,
    /// The index of the first token of each document but the first, ascending.
    pub(crate) documents: Vec<usize>,
    pub(crate) predictions: Vec<Prediction>,
    pub(crate) next_sentence: Option<u32>,
    pub(crate) most_tokens: usize,
    pub(crate) most_predictions: usize,
}

impl Example {
    /// Appends a token.
    pub fn push(&mut self, id: u32) {
        self.tokens.extend(&[id], self.tokens.len());
    }

    /// Asks the model for `label` at the token of this index.
    pub fn predict(&mut self, index: usize, label: u32) {
        self.predictions.push(Prediction { token: index, label, weight: 1.0 });
    }

    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.documents.clear();
        self.predictions.clear();
        self.next_sentence = None;
    }
}
