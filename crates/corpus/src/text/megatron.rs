//! Megatron's token files: a `.bin` holds the ids, and the `.idx` beside it says where sequences and
//! documents start.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Extract;
use super::bad_lines::BadLines;
use super::documents::Documents;
use super::tokens::{IDS_AT_A_TIME, IdType};

pub const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const HEADER_BYTES: u64 = 34;
const MISMATCH: &str = "the .bin and the .idx do not match, or one is cut short; copy both again";

/// Whether `path` is either file of a pair.
pub fn has_index(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == "bin" || end == "idx")
        && path.with_extension("idx").is_file()
        && File::open(path.with_extension("idx"))
            .and_then(|mut index| read(&mut index))
            .is_ok_and(|start| start == *MAGIC)
}

fn read<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_u64(input: &mut impl Read) -> io::Result<u64> {
    read(input).map(u64::from_le_bytes)
}

pub struct Megatron {
    ids: BufReader<File>,
    kind: IdType,
    /// The index's three lists.
    lengths: BufReader<File>,
    offsets: BufReader<File>,
    starts: io::Take<BufReader<File>>,
    sequences: u64,
    next_sequence: u64,
    /// The first sequence of the next document.
    next_start: u64,
    /// The ids of the current sequence that are yet to be read.
    left: usize,
    position: u64,
    buffer: Vec<u8>,
}

impl Megatron {
    pub fn open(path: &Path) -> Result<Self> {
        let ids_path = path.with_extension("bin");
        let index_path = path.with_extension("idx");
        let open = |path: &Path, offset| -> Result<_> {
            let mut file = File::open(path).with_context(|| {
                format!(
                    "Megatron's .bin and .idx go together, and {} cannot be read",
                    path.display()
                )
            })?;
            file.seek(SeekFrom::Start(offset))?;
            Ok(BufReader::new(file))
        };
        let mut lengths = open(&index_path, 0)?;
        let header: [u8; HEADER_BYTES as usize] = read(&mut lengths).context(MISMATCH)?;
        let number = |at: usize| read_u64(&mut &header[at..]);
        ensure!(
            header.starts_with(MAGIC) && number(9)? == 1,
            "the .idx is not Megatron's, version 1"
        );
        let kind = match header[17] {
            1 => IdType::U8,
            2 => IdType::I8,
            3 => IdType::I16,
            4 => IdType::I32,
            5 => IdType::I64,
            8 => IdType::U16,
            code => bail!("the .idx names type {code}, which holds no token ids"),
        };
        let sequences = number(18)?;
        let starts = number(26)?;
        let needed = u128::from(HEADER_BYTES) + 12 * u128::from(sequences) + 8 * u128::from(starts);
        ensure!(needed <= index_path.metadata()?.len().into(), MISMATCH);
        let ids = open(&ids_path, 0)?;
        let mut size = 0;
        if sequences > 0 {
            let mut last = open(&index_path, HEADER_BYTES + 4 * (sequences - 1))?;
            let last = u32::from_le_bytes(read(&mut last)?);
            let offset = read_u64(&mut open(&index_path, HEADER_BYTES + 12 * sequences - 8)?)?;
            size = offset.saturating_add(u64::from(last) * kind.bytes() as u64);
        }
        ensure!(size == ids_path.metadata()?.len(), MISMATCH);
        let offsets = open(&index_path, HEADER_BYTES + 4 * sequences)?;
        let starts = open(&index_path, HEADER_BYTES + 12 * sequences)?.take(8 * starts);
        Ok(Self {
            ids,
            kind,
            lengths,
            offsets,
            starts,
            sequences,
            next_sequence: 0,
            next_start: 0,
            left: 0,
            position: 0,
            buffer: Vec::new(),
        })
    }

    /// Returns false at the end. Past the last document that is listed, each sequence is one.
    fn start_sequence(&mut self, documents: &mut Documents) -> Result<bool> {
        if self.next_start <= self.next_sequence || self.next_sequence == self.sequences {
            documents.end();
        }
        while self.next_start <= self.next_sequence && self.starts.limit() > 0 {
            self.next_start = read_u64(&mut self.starts)?;
            ensure!(self.next_start <= self.sequences, MISMATCH);
        }
        if self.next_sequence == self.sequences {
            return Ok(false);
        }
        self.next_sequence += 1;
        self.left = u32::from_le_bytes(read(&mut self.lengths)?) as usize;
        ensure!(read_u64(&mut self.offsets)? == self.position, MISMATCH);
        Ok(true)
    }
}

impl Extract for Megatron {
    fn extract(&mut self, documents: &mut Documents, _: &mut BadLines) -> Result<bool> {
        while !documents.is_full() && (self.left > 0 || self.start_sequence(documents)?) {
            let count = self.left.min(IDS_AT_A_TIME);
            self.buffer.resize(count * self.kind.bytes(), 0);
            self.ids.read_exact(&mut self.buffer).context(MISMATCH)?;
            (self.kind.add(&self.buffer, documents))
                .with_context(|| format!("sequence {}", self.next_sequence))?;
            self.left -= count;
            self.position += self.buffer.len() as u64;
        }
        Ok(!documents.is_empty())
    }

    fn bytes_read(&self) -> u64 {
        self.position
    }
}
