//! TFRecord framing: a length, its checksum, the payload, its checksum.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use crate::prefetch;

pub(crate) const HEADER_BYTES: usize = 12;
/// The bytes that framing adds to each payload.
pub const FRAME_BYTES: usize = HEADER_BYTES + 4;
/// The longest payload: a training record takes a few kilobytes.
const MAX_RECORD_BYTES: usize = 64 << 20;

pub(crate) const CUT_SHORT: &str = "the record is cut short; copy or create the file again";

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub(crate) fn is_header(header: &[u8; HEADER_BYTES]) -> bool {
    checksum(&header[..8]) == header[8..]
}

pub(crate) fn payload_length(header: &[u8; HEADER_BYTES]) -> Result<usize> {
    ensure!(is_header(header), "the record's length is damaged; copy or create the file again");
    let length = u64::from_le_bytes(header[..8].try_into()?);
    ensure!(
        length <= MAX_RECORD_BYTES as u64,
        "the record claims {length} bytes, and the limit is {MAX_RECORD_BYTES}"
    );
    Ok(length as usize)
}

/// The checked payload of the record that `bytes` starts with.
pub(crate) fn first_payload(bytes: &[u8]) -> Result<&[u8]> {
    let length = payload_length(bytes.first_chunk().context(CUT_SHORT)?)?;
    check_payload(bytes.get(..length + FRAME_BYTES).context(CUT_SHORT)?)
}

/// The payload of one framed record, unchecked.
pub(crate) fn payload_of(record: &[u8]) -> &[u8] {
    &record[HEADER_BYTES..record.len() - 4]
}

pub(crate) fn check_payload(record: &[u8]) -> Result<&[u8]> {
    let payload = payload_of(record);
    ensure!(
        record.last_chunk() == Some(&checksum(payload)),
        "the record does not match its checksum; copy or create the file again"
    );
    Ok(payload)
}

/// Cuts up framed records whose lengths are known to be right.
pub(crate) fn split(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u64::from_le_bytes(*records.first_chunk()?) as usize;
        records.split_off(..length.checked_add(FRAME_BYTES)?)
    })
}

/// Framed records in memory, so that many threads can frame what few threads write.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

/// One record of a [`Batch`].
#[derive(Clone, Copy)]
pub struct Framed<'a>(pub(crate) &'a [u8]);

impl Framed<'_> {
    /// See [`prefetch`].
    pub fn prefetch(self) {
        prefetch(self.0);
    }
}

impl Batch {
    /// Keeps the memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    /// Adds the record whose payload `fill` appends.
    pub(crate) fn push(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; HEADER_BYTES]);
        fill(&mut self.bytes);
        let (header, payload) = self.bytes[start..].split_at_mut(HEADER_BYTES);
        let length = (payload.len() as u64).to_le_bytes();
        header[..8].copy_from_slice(&length);
        header[8..].copy_from_slice(&checksum(&length));
        let footer = checksum(payload);
        self.bytes.extend_from_slice(&footer);
        self.ends.push(self.bytes.len());
    }

    /// The records as a file holds them.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn records(&self) -> impl Iterator<Item = Framed<'_>> {
        let mut start = 0;
        self.ends
            .iter()
            .map(move |&end| Framed(&self.bytes[std::mem::replace(&mut start, end)..end]))
    }
}

/// The payloads of the framed records in `block`, with checksums verified. An error ends them.
pub fn records_in(mut block: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    std::iter::from_fn(move || {
        if block.is_empty() {
            return None;
        }
        let payload = first_payload(block);
        block = payload.as_ref().map_or(&[], |payload| &block[payload.len() + FRAME_BYTES..]);
        Some(payload)
    })
}

/// Frames records. It adds no buffer of its own.
pub struct Writer<W: Write>(W);

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> Self {
        Self(output)
    }

    pub fn write(&mut self, payload: &[u8]) -> Result<()> {
        ensure!(
            payload.len() <= MAX_RECORD_BYTES,
            "a record takes {} bytes, and the limit is {MAX_RECORD_BYTES}",
            payload.len()
        );
        let length = (payload.len() as u64).to_le_bytes();
        for part in [&length[..], &checksum(&length), payload, &checksum(payload)] {
            self.0.write_all(part)?;
        }
        Ok(())
    }

    pub fn into_inner(self) -> W {
        self.0
    }
}
