//! Decodes records and removes their padding. Every index is checked here, because a device would
//! follow a wrong one out of bounds.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use coord_records::example;

use super::features::{
    IDS, LABELS, MASK, NAMES, NEXT_SENTENCE, POSITIONS, RecordShape, SEGMENTS, WEIGHTS,
};
use super::{Config, loss};

/// Weights are 0 or 1 in practice. The limit keeps their sum from overflowing.
const MAX_WEIGHT: f32 = 1024.0;

#[derive(Clone, Copy)]
pub(super) struct Token {
    pub id: u32,
    pub segment: u32,
    pub position: u32,
    pub slot: u32,
}

pub(super) struct Prediction {
    /// An index into [`Batch::tokens`].
    pub token: usize,
    pub label: u32,
    pub weight: f32,
}

pub(super) struct Record {
    pub tokens: Range<usize>,
    pub predictions: Range<usize>,
    pub next_sentence: u32,
}

pub(super) struct Batch {
    pub tokens: Vec<Token>,
    pub predictions: Vec<Prediction>,
    pub records: Vec<Record>,
    shape: RecordShape,
    vocab_size: usize,
    type_vocab_size: usize,
    padded: Padded,
}

impl Batch {
    pub fn new(config: &Config, shape: RecordShape) -> Self {
        let tokens = shape.tokens.min(config.max_position_embeddings);
        Self {
            tokens: Vec::new(),
            predictions: Vec::new(),
            records: Vec::new(),
            shape: RecordShape { tokens, ..shape },
            vocab_size: config.vocab_size,
            type_vocab_size: config.type_vocab_size,
            padded: Padded::default(),
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.predictions.clear();
        self.records.clear();
    }

    /// Returns the record's tokens. After an error the batch must be cleared.
    pub fn push(&mut self, slot: u32, record: &[u8], counts: &mut [u64]) -> Result<u64> {
        self.padded.decode(record)?;
        self.padded.check_lengths(self.shape)?;
        let next_sentence = below(NEXT_SENTENCE, self.padded.next_sentence[0], 2)?;
        let tokens = self.push_tokens(slot)?;
        let predictions = self.push_predictions(tokens.start)?;
        let weights = self.predictions[predictions.clone()].iter().map(|each| each.weight);
        loss::count_record(counts, weights);
        let token_count = tokens.len() as u64;
        self.records.push(Record { tokens, predictions, next_sentence });
        Ok(token_count)
    }

    fn push_tokens(&mut self, slot: u32) -> Result<Range<usize>> {
        let Padded { ids, mask, segments, .. } = &self.padded;
        ensure!(mask.first() == Some(&1), "{MASK} must begin with 1, for the [CLS] token");
        let start = self.tokens.len();
        for (((&id, &segment), &mask), position) in ids.iter().zip(segments).zip(mask).zip(0..) {
            if below(MASK, mask, 2)? == 1 {
                let id = below(IDS, id, self.vocab_size)?;
                let segment = below(SEGMENTS, segment, self.type_vocab_size)?;
                self.tokens.push(Token { id, segment, position, slot });
            }
        }
        Ok(start..self.tokens.len())
    }

    fn push_predictions(&mut self, first_token: usize) -> Result<Range<usize>> {
        let Padded { positions, labels, weights, .. } = &self.padded;
        let (tokens, start) = (&self.tokens[first_token..], self.predictions.len());
        for ((&position, &label), &weight) in positions.iter().zip(labels).zip(weights) {
            ensure!(
                (0.0..=MAX_WEIGHT).contains(&weight),
                "{WEIGHTS} holds {weight}, outside 0 to {MAX_WEIGHT}"
            );
            if weight == 0.0 {
                continue;
            }
            let Ok(index) = tokens.binary_search_by_key(&position, |token| token.position.into())
            else {
                bail!("{POSITIONS} holds {position}, where {MASK} shows no token");
            };
            let label = below(LABELS, label, self.vocab_size)?;
            self.predictions.push(Prediction { token: first_token + index, label, weight });
        }
        Ok(start..self.predictions.len())
    }
}

fn below(name: &str, value: i64, limit: usize) -> Result<u32> {
    ensure!((0..limit as i64).contains(&value), "{name} holds {value}, outside 0 to {}", limit - 1);
    Ok(value as u32)
}

/// One record as it is stored. The vectors are reused.
#[derive(Default)]
struct Padded {
    ids: Vec<i64>,
    mask: Vec<i64>,
    segments: Vec<i64>,
    positions: Vec<i64>,
    labels: Vec<i64>,
    weights: Vec<f32>,
    next_sentence: Vec<i64>,
}

impl Padded {
    fn decode(&mut self, record: &[u8]) -> Result<()> {
        let mut seen = [false; NAMES.len()];
        for entry in example::features(record) {
            let (name, feature) = entry?;
            let Some(index) = NAMES.iter().position(|known| *known == name) else { continue };
            seen[index] = true;
            let decoded = match name {
                IDS => feature.int64s(&mut self.ids),
                MASK => feature.int64s(&mut self.mask),
                SEGMENTS => feature.int64s(&mut self.segments),
                POSITIONS => feature.int64s(&mut self.positions),
                LABELS => feature.int64s(&mut self.labels),
                WEIGHTS => feature.floats(&mut self.weights),
                _ => feature.int64s(&mut self.next_sentence),
            };
            decoded.with_context(|| format!("cannot decode {name}"))?;
        }
        match seen.iter().position(|seen| !seen) {
            Some(index) => bail!("it lacks {}", NAMES[index]),
            None => Ok(()),
        }
    }

    fn check_lengths(&self, shape: RecordShape) -> Result<()> {
        let (tokens, predictions) = (self.ids.len(), self.positions.len());
        for (name, found, most) in
            [(IDS, tokens, shape.tokens), (POSITIONS, predictions, shape.predictions)]
        {
            ensure!(found <= most, "{name} has {found} values, and the job's limit is {most}");
        }
        for (name, found, needed) in [
            (MASK, self.mask.len(), tokens),
            (SEGMENTS, self.segments.len(), tokens),
            (LABELS, self.labels.len(), predictions),
            (WEIGHTS, self.weights.len(), predictions),
            (NEXT_SENTENCE, self.next_sentence.len(), 1),
        ] {
            ensure!(found == needed, "{name} has {found} values, and needs {needed}");
        }
        Ok(())
    }
}
