//! Packs a micro-batch and sends it to the device in one copy.

use std::ops::Range;

use anyhow::Result;
use coord_compute::ops::Sequences;
use coord_compute::{Backend, Buffer, Dropout, Limits};
use coord_job::random::derive;

use super::batch::Batch;
use crate::arena::{Arena, ArenaLayout, Matrix};

/// The tokens that a tensor has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowSet {
    Tokens,
    /// One for each prediction.
    Predictions,
    /// The first token of each record.
    Firsts,
    /// `Predictions`, then `Firsts`.
    Selected,
}

/// The most that a micro-batch holds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub records: usize,
    /// In each record, as are `documents` and `predictions`.
    pub tokens: usize,
    pub documents: usize,
    pub predictions: usize,
}

impl Capacity {
    pub(super) fn of(&self, rows: RowSet) -> usize {
        let each = match rows {
            RowSet::Tokens => self.tokens,
            RowSet::Predictions => self.predictions,
            RowSet::Firsts => 1,
            RowSet::Selected => self.predictions + 1,
        };
        self.records * each
    }

    /// Those of a model that has no layers yet.
    pub(super) fn limits(&self) -> Limits {
        Limits {
            rows: self.of(RowSet::Tokens).max(self.of(RowSet::Selected)),
            width: 1,
            sequences: self.records * self.documents,
            sequence_length: self.tokens,
            heads: 1,
            head_size: 1,
            position_bias: false,
            classified_rows: self.of(RowSet::Predictions).max(self.records),
            classes: 1,
        }
    }
}

/// A place in the model where dropout applies, with masks of its own.
#[derive(Clone, Copy)]
pub(super) struct DropoutSite {
    pub number: u64,
    pub rate: f32,
}

/// Where a table lies among a graph's constants.
#[derive(Clone, Copy, Debug)]
pub(super) struct Constant {
    pub start: usize,
    pub end: usize,
}

/// The right answer for each row.
pub(super) struct Labels {
    /// `u32 [rows]`, checked against the number of classes.
    pub classes: Buffer,
    /// `[rows]`, how much each row counts.
    pub weights: Buffer,
}

/// A micro-batch on the device.
pub(super) struct Inputs<'a> {
    pub ids: Buffer,
    pub segments: Buffer,
    /// Within each document.
    pub positions: Buffer,
    /// For each [`RowSet`], in their order, `u32 [rows, 2]`: each row's slot in the global batch
    /// and position in its record.
    origins: [Buffer; 4],
    /// `None` turns dropout off.
    dropout_key: Option<u64>,
    /// The row of each selected token among all tokens.
    selection: Buffer,
    predictions: Labels,
    next_sentence: Labels,
    starts: &'a [u32],
    tiles: Buffer,
    constants: Buffer,
    /// 0, 1, 2 and so on, if the model needs them.
    identity: Buffer,
}

impl Inputs<'_> {
    pub fn is_training(&self) -> bool {
        self.dropout_key.is_some()
    }

    pub fn sequences(&self) -> Sequences<'_> {
        Sequences { starts: self.starts, device_tiles: &self.tiles }
    }

    pub fn constant(&self, constant: Constant) -> Buffer {
        self.constants.slice(constant.start..constant.end)
    }

    pub fn labels(&self, rows: RowSet) -> &Labels {
        if rows == RowSet::Firsts { &self.next_sentence } else { &self.predictions }
    }

    /// Where `rows` lie among all tokens, or else among the selected ones.
    pub fn range(&self, rows: RowSet) -> Range<usize> {
        let predictions = self.predictions.classes.len();
        let selected = self.selection.len();
        match rows {
            RowSet::Tokens => 0..self.ids.len(),
            RowSet::Predictions => 0..predictions,
            RowSet::Firsts => predictions..selected,
            RowSet::Selected => 0..selected,
        }
    }

    pub fn dropout(&self, site: DropoutSite, rows: RowSet) -> Option<Dropout<'_>> {
        let key = derive(self.dropout_key?, site.number);
        let origins = &self.origins[rows as usize];
        (site.rate > 0.0).then_some(Dropout { rate: site.rate, key, origins })
    }

    /// The index of each of `rows` among `all`, which is the same set or else all tokens.
    pub fn among(&self, rows: RowSet, all: RowSet) -> Buffer {
        let range = self.range(rows);
        if rows == all { self.identity.prefix(range.len()) } else { self.selection.slice(range) }
    }
}

pub(super) struct Uploader {
    matrix: Matrix,
    constants: Vec<u32>,
    identity_len: usize,
    words: Vec<u32>,
    starts: Vec<u32>,
}

impl Uploader {
    pub fn new(
        arena: &mut ArenaLayout,
        capacity: Capacity,
        constants: Vec<u32>,
        needs_identity: bool,
    ) -> Self {
        let identity_len = if needs_identity { capacity.limits().rows } else { 0 };
        // Five words for a token; five for a selected row, with its label; and three for a tile.
        let rows = capacity.of(RowSet::Tokens) + capacity.of(RowSet::Selected);
        let tiles = Sequences::most_tiles(capacity.of(RowSet::Tokens), capacity.limits().sequences);
        let matrix = arena.words(5 * rows + 3 * tiles + constants.len() + identity_len, 1);
        Self { matrix, constants, identity_len, words: Vec::new(), starts: Vec::new() }
    }

    /// `records` is not empty.
    pub fn upload(
        &mut self,
        backend: &mut dyn Backend,
        arena: &Arena,
        batch: &Batch,
        records: Range<usize>,
        dropout_key: Option<u64>,
    ) -> Result<Inputs<'_>> {
        let records = &batch.records[records];
        let first = &records[0];
        let last = &records[records.len() - 1];
        let tokens = first.tokens.start..last.tokens.end;
        let predictions = &batch.predictions[first.predictions.start..last.predictions.end];
        let row = |token: usize| (token - first.tokens.start) as u32;
        let first_tokens = records.iter().map(|record| record.tokens.start);
        let selected = predictions.iter().map(|each| each.token).chain(first_tokens);
        let origin = |token: usize| [batch.slots[token], batch.tokens.positions[token]];
        let pairs = records.iter().map(|record| record.next_sentence);
        self.starts.clear();
        let documents = &batch.documents[first.documents.start..last.documents.end];
        self.starts.extend(documents.iter().map(|it| it.first_token).chain([tokens.end]).map(row));
        let positions =
            documents.iter().zip(self.starts.array_windows()).flat_map(|(it, [start, end])| {
                let in_record = &batch.tokens.positions[it.first_token..][..(end - start) as usize];
                in_record.iter().map(|position| position - it.offset)
            });

        self.words.clear();
        let buffer = arena.rows(self.matrix, self.matrix.rows);
        let mut packer = Packer { words: &mut self.words, buffer: &buffer };
        let inputs = Inputs {
            ids: packer.pack(batch.tokens.ids[tokens.clone()].iter().copied()),
            segments: packer.pack(batch.tokens.segments[tokens.clone()].iter().copied()),
            positions: packer.pack(positions),
            origins: {
                let of_tokens = packer.pack(tokens.flat_map(origin));
                let of_selected = packer.pack(selected.clone().flat_map(origin));
                let of_predictions = of_selected.prefix(2 * predictions.len());
                let of_firsts = of_selected.slice(of_predictions.len()..of_selected.len());
                [of_tokens, of_predictions, of_firsts, of_selected]
            },
            dropout_key,
            selection: packer.pack(selected.map(row)),
            predictions: Labels {
                classes: packer.pack(predictions.iter().map(|each| each.label)),
                weights: packer.pack(predictions.iter().map(|each| each.weight.to_bits())),
            },
            next_sentence: Labels {
                classes: packer.pack(pairs.clone().map(|label| label.unwrap_or(0))),
                weights: packer.pack(pairs.map(|label| f32::from(label.is_some()).to_bits())),
            },
            starts: &self.starts,
            tiles: packer.pack(Sequences::tiles(&self.starts).flatten()),
            constants: packer.pack(self.constants.iter().copied()),
            identity: packer.pack(0..self.identity_len as u32),
        };
        let used = buffer.prefix(self.words.len());
        backend.upload(bytemuck::cast_slice(&self.words), &used)?;
        Ok(inputs)
    }
}

struct Packer<'a> {
    words: &'a mut Vec<u32>,
    buffer: &'a Buffer,
}

impl Packer<'_> {
    /// Appends `words`, and returns where they will lie on the device.
    fn pack(&mut self, words: impl Iterator<Item = u32>) -> Buffer {
        let start = self.words.len();
        self.words.extend(words);
        self.buffer.slice(start..self.words.len())
    }
}
