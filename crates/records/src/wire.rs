//! As much of Protocol Buffers' wire format as `tf.train.Example` needs.

use anyhow::{Context, Result, bail, ensure};

const MALFORMED: &str = "the record is not a tf.train.Example";

pub enum Value<'a> {
    Varint(u64),
    Fixed64,
    Bytes(&'a [u8]),
    Fixed32([u8; 4]),
}

impl<'a> Value<'a> {
    pub fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Ok(bytes),
            _ => bail!(MALFORMED),
        }
    }
}

#[inline]
pub fn take_varint(input: &mut &[u8]) -> Result<u64> {
    let mut value = 0;
    let mut shift = 0;
    while let [byte, rest @ ..] = *input
        && shift < 64
    {
        *input = rest;
        value |= ((*byte & 0x7f) as u64) << shift;
        if *byte < 0x80 {
            return Ok(value);
        }
        shift += 7;
    }
    bail!(MALFORMED)
}

/// If `input` starts with bytes in field `number` (below 16), fewer than 16,384: those, and the rest.
#[inline]
pub fn split_short_field(input: &[u8], number: u64) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match input.strip_prefix(&[(number << 3 | 2) as u8])? {
        [low @ ..0x80, rest @ ..] => (usize::from(*low), rest),
        [low, high @ ..0x80, rest @ ..] => {
            (usize::from(low & 0x7f) | usize::from(*high) << 7, rest)
        }
        _ => return None,
    };
    rest.split_at_checked(length)
}

/// Likewise, if that field is all of `input`.
#[inline]
pub fn only_short_field(input: &[u8], number: u64) -> Option<&[u8]> {
    match split_short_field(input, number)? {
        (field, []) => Some(field),
        _ => None,
    }
}

fn take_bytes<'a>(input: &mut &'a [u8], count: u64) -> Result<&'a [u8]> {
    input.split_off(..usize::try_from(count)?).context(MALFORMED)
}

/// Takes a field's number and value off the front of `input`.
pub fn take_field<'a>(input: &mut &'a [u8]) -> Result<(u64, Value<'a>)> {
    let tag = take_varint(input)?;
    ensure!(tag >> 3 != 0, MALFORMED);
    let value = match tag & 7 {
        0 => Value::Varint(take_varint(input)?),
        1 => take_bytes(input, 8).map(|_| Value::Fixed64)?,
        2 => {
            let length = take_varint(input)?;
            Value::Bytes(take_bytes(input, length)?)
        }
        5 => Value::Fixed32(take_bytes(input, 4)?.try_into()?),
        _ => bail!(MALFORMED),
    };
    Ok((tag >> 3, value))
}

/// Takes fields off `input` up to the next one numbered `wanted`; unknown fields are skipped.
pub fn take_next<'a>(input: &mut &'a [u8], wanted: u64) -> Result<Option<Value<'a>>> {
    while !input.is_empty() {
        let (number, value) = take_field(input)?;
        if number == wanted {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

#[inline]
pub fn put_varint(output: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        output.push(value as u8 | 0x80);
        value >>= 7;
    }
    output.push(value as u8);
}

/// Starts a field, numbered below 16, whose `length` bytes follow.
#[inline]
pub fn put_header(output: &mut Vec<u8>, number: u64, length: usize) {
    debug_assert!(number < 16);
    let tag = (number << 3 | 2) as u8;
    if length < 0x80 {
        output.extend_from_slice(&[tag, length as u8]);
    } else {
        output.extend_from_slice(&[tag, length as u8 | 0x80]);
        put_varint(output, length as u64 >> 7);
    }
}

/// The size of a field of `length` bytes with its header, for field numbers below 16.
pub fn field_size(length: usize) -> usize {
    2 + (length | 1).ilog2() as usize / 7 + length
}
