//! A record as it is stored, and the example that a task makes of it.

use anyhow::{Context, Result};
use coord_job::random::derive;
use coord_records::example::{self, Feature};

use crate::tasks::features::IDS;

/// One `tf.train.Example` of the job's shards, and the random numbers that go with it.
pub struct Record<'a> {
    bytes: &'a [u8],
    key: u64,
    draws: u64,
}

impl<'a> Record<'a> {
    pub(crate) fn new(bytes: &'a [u8], key: u64) -> Self {
        Self { bytes, key, draws: 0 }
    }

    /// The feature `input_ids`.
    pub fn tokens(&self) -> Result<Vec<u32>> {
        let id = |id| u32::try_from(id).ok().with_context(|| format!("{IDS} holds {id}"));
        self.integers(IDS)?.into_iter().map(id).collect()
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
        let mut found = None;
        for entry in example::features(self.bytes) {
            let (stored, feature) = entry?;
            found = if stored == name { Some(feature) } else { found };
        }
        let mut values = Vec::new();
        let feature = found.with_context(|| format!("it lacks {name}"))?;
        read(&feature, &mut values).with_context(|| format!("cannot decode {name}"))?;
        Ok(values)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub id: u32,
    pub segment: u32,
    pub position: u32,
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
    pub(crate) tokens: Vec<Token>,
    pub(crate) predictions: Vec<Prediction>,
    pub(crate) next_sentence: Option<u32>,
    pub(crate) most_tokens: usize,
    pub(crate) most_predictions: usize,
}

impl Example {
    /// Appends a token.
    pub fn push(&mut self, id: u32) {
        self.tokens.push(Token { id, segment: 0, position: self.tokens.len() as u32 });
    }

    /// Asks the model for `label` at the token of this index.
    pub fn predict(&mut self, index: usize, label: u32) {
        self.predictions.push(Prediction { token: index, label, weight: 1.0 });
    }

    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.predictions.clear();
        self.next_sentence = None;
    }
}
