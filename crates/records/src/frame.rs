//! TFRecord framing: a length, its checksum, the payload, its checksum.

use std::io::Write;

use anyhow::{Context, Result, ensure};

pub(crate) const HEADER_BYTES: usize = 12;
/// The bytes that framing adds to each payload.
pub const FRAME_BYTES: usize = HEADER_BYTES + 4;
/// The longest payload: a training record takes a few kilobytes.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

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
    let (header, rest) = bytes.split_first_chunk().context(CUT_SHORT)?;
    let length = payload_length(header)?;
    let (payload, stored) = rest.get(..length + 4).context(CUT_SHORT)?.split_at(length);
    ensure!(
        checksum(payload) == stored,
        "the record does not match its checksum; copy or create the file again"
    );
    Ok(payload)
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
