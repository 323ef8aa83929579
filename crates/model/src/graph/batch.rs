//! The examples of a batch, one after another. Every index is checked here, because a device would
//! follow a wrong one out of bounds.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Index;
use crate::api::{Example, Prediction, Tokens};
use crate::tasks::features::{IDS, SEGMENTS, all_below, below};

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
        all_below(IDS, &tokens.ids, self.ids)?;
        all_below(SEGMENTS, &tokens.segments, self.segments)?;
        all_below("a token's position", &tokens.positions, self.positions)?;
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
    pub tokens: Tokens,
    /// For each token, its record's slot in the global batch.
    pub slots: Vec<u32>,
    /// Their `token` is an index into `tokens`.
    pub predictions: Vec<Prediction>,
    pub records: Vec<Entry>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.slots.clear();
        self.predictions.clear();
        self.records.clear();
    }

    pub fn push(&mut self, slot: u32, example: &Example) {
        let (first_token, first_prediction) = (self.tokens.len(), self.predictions.len());
        let moved = |own: &Prediction| Prediction { token: first_token + own.token, ..*own };
        self.tokens.append(&example.tokens);
        self.slots.resize(self.tokens.len(), slot);
        self.predictions.extend(example.predictions.iter().map(moved));
        self.records.push(Entry {
            tokens: first_token..self.tokens.len(),
            predictions: first_prediction..self.predictions.len(),
            next_sentence: example.next_sentence,
        });
    }
}
