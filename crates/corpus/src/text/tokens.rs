//! Files of token ids, end to end: llm.c's, which has a header, and those that have none.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};

use super::bad_lines::BadLines;
use super::bytes::Bytes;
use super::documents::Documents;
use super::{CHUNK_BYTES, Extract};

const LLMC_HEADER_BYTES: usize = 1024;
pub const IDS_AT_A_TIME: usize = CHUNK_BYTES / 4;

/// How an id is stored, always with its low byte first.
#[derive(Clone, Copy, PartialEq)]
pub enum IdType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    I64,
}

impl IdType {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    pub fn add(self, bytes: &[u8], documents: &mut Documents) -> Result<()> {
        fn ids<const N: usize, T: Into<i64>>(
            bytes: &[u8],
            parse: impl Fn([u8; N]) -> T,
        ) -> impl Iterator<Item = i64> {
            bytes.as_chunks().0.iter().map(move |&id| parse(id).into())
        }
        match self {
            Self::U8 => documents.extend_ids(ids(bytes, u8::from_le_bytes)),
            Self::I8 => documents.extend_ids(ids(bytes, i8::from_le_bytes)),
            Self::U16 => documents.extend_ids(ids(bytes, u16::from_le_bytes)),
            Self::I16 => documents.extend_ids(ids(bytes, i16::from_le_bytes)),
            Self::U32 => documents.extend_ids(ids(bytes, u32::from_le_bytes)),
            Self::I32 => documents.extend_ids(ids(bytes, i32::from_le_bytes)),
            Self::I64 => documents.extend_ids(ids(bytes, i64::from_le_bytes)),
        }
    }
}

/// The type and number of the ids, if the file starts with llm.c's header.
pub fn llmc_header(start: &[u8]) -> Option<(IdType, u64)> {
    let words = start.get(..LLMC_HEADER_BYTES)?.as_chunks().0;
    match [0, 1, 2].map(|index| u32::from_le_bytes(words[index])) {
        [20240520, 1, count] => Some((IdType::U16, count.into())),
        [20240801, 7, count] => Some((IdType::U32, count.into())),
        _ => None,
    }
}

pub struct Tokens {
    input: Bytes,
    kind: IdType,
    /// How many ids the header promises.
    promised: Option<u64>,
    count: u64,
    buffer: Vec<u8>,
}

impl Tokens {
    pub fn llmc(mut input: Bytes) -> Result<Self> {
        let (kind, promised) = llmc_header(input.start()).context("llm.c's header is not there")?;
        io::copy(&mut input.by_ref().take(LLMC_HEADER_BYTES as u64), &mut io::sink())?;
        Ok(Self { input, kind, promised: Some(promised), count: 0, buffer: Vec::new() })
    }

    pub fn headerless(input: Bytes, kind: IdType) -> Result<Self> {
        // The upper halves of wider ids would pass for tokens: 0, or up to 3 in a large vocabulary.
        let most = if kind == IdType::U16 { 3 } else { 0 };
        let is_small = |id: &[u8]| id[0] <= most && id[1..].iter().all(|&byte| byte == 0);
        let pairs = input.start().chunks_exact(2 * kind.bytes());
        let halves = pairs.map(|pair| pair.split_at(kind.bytes()));
        if halves.len() >= 32
            && halves.clone().all(|(_, upper)| is_small(upper))
            && !halves.clone().all(|(lower, _)| is_small(lower))
        {
            ensure!(
                kind != IdType::U16,
                "the ids are wider than 16 bits; use --input_format uint32"
            );
            bail!("the ids have 64 bits; save them with NumPy's `astype(\"uint32\").tofile`");
        }
        Ok(Self { input, kind, promised: None, count: 0, buffer: Vec::new() })
    }
}

impl Extract for Tokens {
    fn extract(&mut self, documents: &mut Documents, _: &mut BadLines) -> Result<bool> {
        let width = self.kind.bytes();
        self.buffer.clear();
        self.input.by_ref().take((IDS_AT_A_TIME * width) as u64).read_to_end(&mut self.buffer)?;
        self.count += (self.buffer.len() / width) as u64;
        let advice = match (self.promised, self.kind) {
            (None, IdType::U32) => "if its ids have 16 bits, use --input_format uint16",
            _ => "copy it again",
        };
        if let Err(error) = self.kind.add(&self.buffer, documents) {
            bail!("{error}, so the file is not what it was taken for; {advice}");
        }
        ensure!(self.buffer.len().is_multiple_of(width), "the file ends inside an id; {advice}");
        if let (Some(promised), []) = (self.promised, &self.buffer[..]) {
            let count = self.count;
            ensure!(
                count == promised,
                "the file holds {count} ids, and its header says {promised}; {advice}"
            );
        }
        Ok(!self.buffer.is_empty())
    }

    fn bytes_read(&self) -> u64 {
        self.input.stored_bytes()
    }
}
