//! `tf.train.Example`: a map from names to lists of integers, floats or byte strings.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
pub use coord_job::FeatureKind;

use crate::frame::Batch;
use crate::packed::{Integer, unpack};
use crate::wire::{
    Value, field_size, only_short_field, put_header, put_varint, split_short_field, take_field,
    take_next,
};

const KINDS: [FeatureKind; 3] = [FeatureKind::Bytes, FeatureKind::Float, FeatureKind::Int64];

/// The number of the field of `tf.train.Feature` that holds lists of this kind.
pub(crate) fn field_of(kind: FeatureKind) -> u64 {
    match kind {
        FeatureKind::Bytes => 1,
        FeatureKind::Float => 2,
        FeatureKind::Int64 => 3,
    }
}

/// The features of an example in their stored order, without copying. An error ends them.
pub fn features(mut payload: &[u8]) -> impl Iterator<Item = Result<(&str, Feature<'_>)>> {
    let mut entries: &[u8] = &[];
    if let Some(split) = split_short_field(payload, 1) {
        (entries, payload) = split;
    }
    std::iter::from_fn(move || {
        if let Some((entry, rest)) = split_usual_entry(entries) {
            entries = rest;
            return Some(Ok(entry));
        }
        let entry = take_entry(&mut payload, &mut entries).transpose()?.and_then(parse_entry);
        if entry.is_err() {
            payload = &[];
            entries = &[];
        }
        Some(entry)
    })
}

/// A short cut for an entry as writers make it: a name, then one packed list of numbers.
#[inline]
fn split_usual_entry(entries: &[u8]) -> Option<((&str, Feature<'_>), &[u8])> {
    let (entry, rest) = split_short_field(entries, 1)?;
    let (name, after_name) = split_short_field(entry, 1)?;
    let message = only_short_field(after_name, 2)?;
    let list_of = |kind| Some((kind, only_short_field(message, field_of(kind))?));
    let (kind, list) = list_of(FeatureKind::Int64).or_else(|| list_of(FeatureKind::Float))?;
    let feature = Feature { kind, message, packed: Some(only_short_field(list, 1)?) };
    Some(((str::from_utf8(name).ok()?, feature), rest))
}

fn take_entry<'a>(example: &mut &'a [u8], entries: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
    loop {
        if let Some(entry) = take_next(entries, 1)? {
            return entry.bytes().map(Some);
        }
        let Some(map) = take_next(example, 1)? else { return Ok(None) };
        *entries = map.bytes()?;
    }
}

fn parse_entry(mut entry: &[u8]) -> Result<(&str, Feature<'_>)> {
    let (mut name, mut message): (&[u8], &[u8]) = (&[], &[]);
    while !entry.is_empty() {
        match take_field(&mut entry)? {
            (1, value) => name = value.bytes()?,
            (2, value) => message = value.bytes()?,
            _ => {}
        }
    }
    Ok((str::from_utf8(name).context("a feature's name is not UTF-8")?, Feature::parse(message)?))
}

/// One list, still encoded. A feature that holds no list reads as no byte strings.
#[derive(Clone, Copy, Debug)]
pub struct Feature<'a> {
    kind: FeatureKind,
    message: &'a [u8],
    /// The numbers, if they are known to be all that `message` holds.
    packed: Option<&'a [u8]>,
}

impl<'a> Feature<'a> {
    fn parse(message: &'a [u8]) -> Result<Self> {
        let mut rest = message;
        let mut kind = None;
        while !rest.is_empty() {
            let (number, _) = take_field(&mut rest)?;
            if let Some(found) = KINDS.into_iter().find(|&kind| field_of(kind) == number) {
                ensure!(*kind.get_or_insert(found) == found, "a feature holds two kinds of list");
            }
        }
        Ok(Self { kind: kind.unwrap_or(FeatureKind::Bytes), message, packed: None })
    }

    pub fn kind(&self) -> FeatureKind {
        self.kind
    }

    /// Replaces the contents of `values`.
    pub fn int64s(&self, values: &mut Vec<i64>) -> Result<()> {
        self.integers(values)
    }

    /// Likewise, for a list of integers that must all fit.
    pub fn uint32s(&self, values: &mut Vec<u32>) -> Result<()> {
        self.integers(values)
    }

    fn integers<T: Integer>(&self, values: &mut Vec<T>) -> Result<()> {
        values.clear();
        self.for_each_field(FeatureKind::Int64, |field| match field {
            Value::Varint(value) => T::from_varint(value).map(|value| values.push(value)),
            field => unpack(field.bytes()?, values),
        })
    }

    /// Replaces the contents of `values`.
    pub fn floats(&self, values: &mut Vec<f32>) -> Result<()> {
        values.clear();
        self.for_each_field(FeatureKind::Float, |field| {
            if let Value::Fixed32(bytes) = field {
                values.push(f32::from_le_bytes(bytes));
                return Ok(());
            }
            let (whole, rest) = field.bytes()?.as_chunks();
            ensure!(rest.is_empty(), "a list of floats ends in the middle of one");
            values.extend(whole.iter().map(|&bytes| f32::from_le_bytes(bytes)));
            Ok(())
        })
    }

    pub fn byte_strings(&self) -> Result<Vec<&'a [u8]>> {
        let mut values = Vec::new();
        self.for_each_field(FeatureKind::Bytes, |field| {
            values.push(field.bytes()?);
            Ok(())
        })?;
        Ok(values)
    }

    fn for_each_field(
        &self,
        kind: FeatureKind,
        mut visit: impl FnMut(Value<'a>) -> Result<()>,
    ) -> Result<()> {
        if self.kind != kind {
            bail!("expected a list of {kind:?} and found one of {:?}", self.kind);
        }
        if let Some(packed) = self.packed {
            return visit(Value::Bytes(packed));
        }
        let mut message = self.message;
        while let Some(list) = take_next(&mut message, field_of(kind))? {
            let mut list = list.bytes()?;
            while let Some(field) = take_next(&mut list, 1)? {
                visit(field)?;
            }
        }
        Ok(())
    }
}

/// Encodes examples, with lists packed.
#[derive(Default)]
pub struct Builder {
    entries: Vec<u8>,
    packed: Vec<u8>,
    /// Each with its length in the last byte.
    varints: Vec<u32>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn int64s(&mut self, name: &str, values: &[i64]) -> &mut Self {
        for &value in values {
            put_varint(&mut self.packed, value as u64);
        }
        self.add_packed(name, FeatureKind::Int64)
    }

    /// A list of numbers such as token ids, padded with zeros to `length` if shorter.
    pub fn ids(&mut self, name: &str, ids: &[u32], length: usize) -> &mut Self {
        if ids.iter().fold(0, |bits, id| bits | id) < 1 << 21 {
            self.pack_small(ids);
        } else {
            ids.iter().for_each(|&id| put_varint(&mut self.packed, id.into()));
        }
        self.packed.resize(self.packed.len() + length.saturating_sub(ids.len()), 0);
        self.add_packed(name, FeatureKind::Int64)
    }

    /// For numbers of up to three bytes. It has no branches, since which take two bytes cannot be
    /// predicted, and two loops, so that the first vectorizes.
    fn pack_small(&mut self, ids: &[u32]) {
        const ONE_BYTE: u32 = 1 << 24;
        self.varints.clear();
        self.varints.extend(ids.iter().map(|&id| {
            let digits = id + (id & !0x7f) + 2 * (id & !0x3fff);
            let second = if id as i32 > 0x7f { ONE_BYTE | 0x80 } else { 0 };
            let third = if id as i32 > 0x3fff { ONE_BYTE | 0x8000 } else { 0 };
            digits + ONE_BYTE + second + third
        }));
        self.varints.resize(ids.len().next_multiple_of(8), 0);
        self.packed.resize(3 * ids.len() + 4, 0);
        let packed = &mut self.packed[..];
        let mut end = 0;
        // Eight are read at once, ahead of the writes whose places depend on them.
        for &eight in self.varints.as_chunks::<8>().0 {
            for varint in eight {
                packed[end..end + 4].copy_from_slice(&varint.to_le_bytes());
                end += (varint / ONE_BYTE) as usize;
            }
        }
        self.packed.truncate(end);
    }

    /// A list of `length` numbers, which are 1 at the places `ones` and else 0.
    pub fn flags(&mut self, name: &str, ones: Range<usize>, length: usize) -> &mut Self {
        self.packed.resize(length, 0);
        self.packed[ones].fill(1);
        self.add_packed(name, FeatureKind::Int64)
    }

    pub fn floats(&mut self, name: &str, values: &[f32]) -> &mut Self {
        self.packed.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self.add_packed(name, FeatureKind::Float)
    }

    /// The payload. The builder is then empty, and keeps its memory for the next example.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut payload = Vec::with_capacity(field_size(self.entries.len()));
        put_header(&mut payload, 1, self.entries.len());
        payload.append(&mut self.entries);
        payload
    }

    /// As [`finish`](Self::finish), but adds the record to `batch`.
    pub fn finish_into(&mut self, batch: &mut Batch) {
        batch.push(|payload| {
            put_header(payload, 1, self.entries.len());
            payload.append(&mut self.entries);
        });
    }

    fn add_packed(&mut self, name: &str, kind: FeatureKind) -> &mut Self {
        let list = field_size(self.packed.len());
        let feature = field_size(list);
        let output = &mut self.entries;
        put_header(output, 1, field_size(name.len()) + field_size(feature));
        put_header(output, 1, name.len());
        output.extend_from_slice(name.as_bytes());
        put_header(output, 2, feature);
        put_header(output, field_of(kind), list);
        put_header(output, 1, self.packed.len());
        output.append(&mut self.packed);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::Builder;

    #[test]
    fn ids_of_every_width_are_encoded_as_other_numbers_are() {
        let edges = [0, 1, 127, 128, 16_383, 16_384, 30_000, (1 << 21) - 1, 5, 1 << 21, u32::MAX];
        for count in 0..=edges.len() {
            let mut numbers: Vec<i64> = edges[..count].iter().map(|&id| id.into()).collect();
            numbers.resize(count.max(4), 0);
            let expected = Builder::new().int64s("ids", &numbers).finish();
            assert_eq!(Builder::new().ids("ids", &edges[..count], 4).finish(), expected);
        }
    }
}
