//! The examples of a batch, one after another. Every index is checked here, because a device would
//! follow a wrong one out of bounds.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Index;
use crate::api::{Example, Prediction, Token};
use crate::tasks::features::{IDS, SEGMENTS, below};

/// How many values of each index a model's tables have room for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub ids: usize,
    pub segments: usize,
    pub positions: usize,
    /// `None` until the model predicts.
    pub labels: Option<usize>,
    /// Whether it predicts next-sentence labels too.
    pub has_pairs: bool,
}

impl Default for Bounds {
    fn default() -> Self {
        let any = u32::MAX as usize;
        Self { ids: any, segments: any, positions: any, labels: None, has_pairs: false }
    }
}

impl Bounds {
    pub(super) fn narrow(&mut self, index: Index, rows: usize) {
        let bound = match index {
            Index::Token => &mut self.ids,
            Index::Segment => &mut self.segments,
            Index::Position => &mut self.positions,
        };
        *bound = rows.min(*bound);
    }

    pub(super) fn check(&self, example: &Example) -> Result<()> {
        let Example { tokens, predictions, most_tokens, most_predictions, .. } = example;
        ensure!(
            (1..=*most_tokens).contains(&tokens.len()) && predictions.len() <= *most_predictions,
            "the task made {} tokens and {} predictions of it, and the limits are 1 to \
             {most_tokens} and {most_predictions}",
            tokens.len(),
            predictions.len()
        );
        for token in tokens {
            below(IDS, token.id.into(), self.ids)?;
            below(SEGMENTS, token.segment.into(), self.segments)?;
            below("a token's position", token.position.into(), self.positions)?;
        }
        for prediction in predictions {
            let index = i64::try_from(prediction.token).unwrap_or(i64::MAX);
            below("a prediction's index", index, tokens.len())?;
            below("a prediction's label", prediction.label.into(), self.labels.unwrap_or(0))?;
        }
        Ok(())
    }
}

pub(super) struct Entry {
    pub tokens: Range<usize>,
    pub predictions: Range<usize>,
    pub next_sentence: Option<u32>,
}

#[derive(Default)]
pub(super) struct Batch {
    /// Each with its record's slot in the global batch.
    pub tokens: Vec<(Token, u32)>,
    /// Their `token` is an index into `tokens`.
    pub predictions: Vec<Prediction>,
    pub records: Vec<Entry>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.predictions.clear();
        self.records.clear();
    }

    pub fn push(&mut self, slot: u32, example: &Example) {
        let (first_token, first_prediction) = (self.tokens.len(), self.predictions.len());
        let moved = |own: &Prediction| Prediction { token: first_token + own.token, ..*own };
        self.tokens.extend(example.tokens.iter().map(|&token| (token, slot)));
        self.predictions.extend(example.predictions.iter().map(moved));
        self.records.push(Entry {
            tokens: first_token..self.tokens.len(),
            predictions: first_prediction..self.predictions.len(),
            next_sentence: example.next_sentence,
        });
    }
}
