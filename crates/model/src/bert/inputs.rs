//! Packs a micro-batch and sends it to the device in one copy.

use std::ops::Range;

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::Sequences;

use super::batch::{Batch, Token};
use super::features::RecordShape;
use crate::layers::Labels;
use crate::{Blueprint, Context, Matrix, Rows};

/// The most that a micro-batch holds.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub records: usize,
    pub tokens: usize,
    pub predictions: usize,
}

impl Capacity {
    pub fn new(shape: RecordShape, records: usize) -> Self {
        Self { records, tokens: records * shape.tokens, predictions: records * shape.predictions }
    }

    /// Rows of a [`Selection`].
    pub fn selected(&self) -> usize {
        self.predictions + self.records
    }

    /// Rows of any activation.
    pub fn rows(&self) -> usize {
        self.tokens.max(self.selected())
    }
}

/// The rows that the heads read: one for each prediction, then each record's first token.
pub(super) struct Selection {
    /// `u32`: the row of each among all tokens.
    pub indices: Buffer,
    pub rows: Rows,
}

/// A micro-batch on the device.
pub(super) struct Inputs<'a> {
    pub ids: Buffer,
    pub segments: Buffer,
    pub positions: Buffer,
    pub tokens: Rows,
    pub selection: Selection,
    pub masked_lm: Labels,
    pub next_sentence: Labels,
    starts: &'a [u32],
    device_starts: Buffer,
}

impl Inputs<'_> {
    pub fn sequences(&self) -> Sequences<'_> {
        Sequences { starts: self.starts, device_starts: &self.device_starts }
    }
}

pub(super) struct Uploader {
    room: Matrix,
    room_len: usize,
    words: Vec<u32>,
    starts: Vec<u32>,
}

impl Uploader {
    pub fn new(blueprint: &mut Blueprint, capacity: Capacity) -> Self {
        // Five words for a token; five for a selected row, with its label; and the starts.
        let room_len = 5 * capacity.tokens + 5 * capacity.selected() + capacity.records + 1;
        let room = blueprint.words(room_len, 1);
        Self { room, room_len, words: Vec::new(), starts: Vec::new() }
    }

    /// `records` is not empty.
    pub fn upload(
        &mut self,
        context: &mut Context<'_>,
        batch: &Batch,
        records: Range<usize>,
        dropout_key: Option<u64>,
    ) -> Result<Inputs<'_>> {
        let records = &batch.records[records];
        let (first, last) = (&records[0], &records[records.len() - 1]);
        let tokens = &batch.tokens[first.tokens.start..last.tokens.end];
        let predictions = &batch.predictions[first.predictions.start..last.predictions.end];
        let row = |token: usize| (token - first.tokens.start) as u32;
        let first_tokens = records.iter().map(|record| record.tokens.start);
        let selected = predictions.iter().map(|each| each.token).chain(first_tokens.clone());
        let origin = |token: &Token| [token.slot, token.position];
        self.starts.clear();
        self.starts.extend(first_tokens.chain([last.tokens.end]).map(row));

        self.words.clear();
        let room = context.rows(self.room, self.room_len);
        let mut packer = Packer { words: &mut self.words, room: &room };
        let inputs = Inputs {
            ids: packer.pack(tokens.iter().map(|token| token.id)),
            segments: packer.pack(tokens.iter().map(|token| token.segment)),
            positions: packer.pack(tokens.iter().map(|token| token.position)),
            tokens: Rows { origins: packer.pack(tokens.iter().flat_map(origin)), dropout_key },
            selection: Selection {
                indices: packer.pack(selected.clone().map(row)),
                rows: Rows {
                    origins: packer.pack(selected.flat_map(|token| origin(&batch.tokens[token]))),
                    dropout_key,
                },
            },
            masked_lm: Labels {
                classes: packer.pack(predictions.iter().map(|each| each.label)),
                weights: packer.pack(predictions.iter().map(|each| each.weight.to_bits())),
            },
            next_sentence: Labels {
                classes: packer.pack(records.iter().map(|record| record.next_sentence)),
                weights: packer.pack(records.iter().map(|_| 1.0_f32.to_bits())),
            },
            starts: &self.starts,
            device_starts: packer.pack(self.starts.iter().copied()),
        };
        let used = room.prefix(self.words.len());
        context.backend.upload(bytemuck::cast_slice(&self.words), &used)?;
        Ok(inputs)
    }
}

struct Packer<'a> {
    words: &'a mut Vec<u32>,
    room: &'a Buffer,
}

impl Packer<'_> {
    /// Appends `words`, and returns where they will lie on the device.
    fn pack(&mut self, words: impl Iterator<Item = u32>) -> Buffer {
        let start = self.words.len();
        self.words.extend(words);
        self.room.slice(start..self.words.len())
    }
}
