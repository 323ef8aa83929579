//! The examples of a batch, one after another.

use std::ops::Range;

use crate::api::{Example, Prediction, Tokens};

pub(super) struct Entry {
    pub tokens: Range<usize>,
    pub documents: Range<usize>,
    pub predictions: Range<usize>,
    pub next_sentence: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Document {
    /// An index into the batch's `tokens`.
    pub first_token: usize,
    /// The position in its record from which its own positions are counted.
    pub offset: u32,
}

#[derive(Default)]
pub(super) struct Batch {
    pub tokens: Tokens,
    /// For each token, its record's slot in the global batch.
    pub slots: Vec<u32>,
    pub documents: Vec<Document>,
    /// Their `token` is an index into `tokens`.
    pub predictions: Vec<Prediction>,
    pub records: Vec<Entry>,
    pub multiply_adds: u64,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.slots.clear();
        self.documents.clear();
        self.predictions.clear();
        self.records.clear();
        self.multiply_adds = 0;
    }

    pub fn push(&mut self, slot: u32, example: &Example) {
        let first_token = self.tokens.len();
        let first_document = self.documents.len();
        let first_prediction = self.predictions.len();
        let moved = |own: &Prediction| Prediction { token: first_token + own.token, ..*own };
        self.tokens.append(&example.tokens);
        self.slots.resize(self.tokens.len(), slot);
        self.documents.push(Document { first_token, offset: 0 });
        self.documents.extend(example.documents.iter().map(|&own| Document {
            first_token: first_token + own,
            offset: example.tokens.positions[own],
        }));
        self.predictions.extend(example.predictions.iter().map(moved));
        self.records.push(Entry {
            tokens: first_token..self.tokens.len(),
            documents: first_document..self.documents.len(),
            predictions: first_prediction..self.predictions.len(),
            next_sentence: example.next_sentence,
        });
    }
}
