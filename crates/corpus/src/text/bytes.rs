//! A file's bytes, unpacked if they are compressed. Contents decide that, never names.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::{CHUNK_BYTES, STANDARD_INPUT, is_stream};

const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

pub struct Bytes {
    input: Box<dyn Read>,
    compression: Option<&'static str>,
    is_stream: bool,
    is_parquet: bool,
    stored_bytes: Rc<Cell<u64>>,
}

struct Counted(Box<dyn Read>, Rc<Cell<u64>>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.update(|total| total + count as u64))
    }
}

impl Bytes {
    pub fn open(path: &Path) -> Result<Self> {
        if path == STANDARD_INPUT {
            return Self::of_stream(Box::new(io::stdin()));
        }
        Ok(Self { is_stream: is_stream(path), ..Self::of_stream(Box::new(File::open(path)?))? })
    }

    pub fn of_stream(mut input: Box<dyn Read>) -> Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(10).read_to_end(&mut start)?;
        let stored_bytes = Rc::new(Cell::new(0));
        let whole = Box::new(Cursor::new(start.clone()).chain(input));
        let counted = |whole| Counted(whole, stored_bytes.clone());
        let (compression, input): (_, Box<dyn Read>) = match start[..] {
            [0x1f, 0x8b, ..] => {
                (Some("gzip"), Box::new(flate2::read::MultiGzDecoder::new(counted(whole))))
            }
            // The second is a skippable frame, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                (Some("zstd"), Box::new(zstd::Decoder::new(counted(whole))?))
            }
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] | [b'B', b'Z', b'h', _, 0x17, 0x72, ..] => {
                (Some("bzip2"), Box::new(bzip2::read::MultiBzDecoder::new(counted(whole))))
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
                let input = io::BufReader::new(counted(whole));
                let reader = lzma_rust2::XzReader::new_mem_limit(input, true, MAX_XZ_MEMORY_KIB);
                (Some("xz"), Box::new(reader))
            }
            _ => (None, whole),
        };
        // Text may start with these letters too, but not with a control character after them.
        let is_parquet = matches!(start[..], [b'P', b'A', b'R', b'1', 0x15 | 0x19, ..]);
        Ok(Self { input, compression, is_stream: true, is_parquet, stored_bytes })
    }

    pub fn is_parquet(&self) -> bool {
        self.is_parquet
    }

    pub fn is_plain_file(&self) -> bool {
        !self.is_stream && self.compression.is_none()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.get()
    }

    /// Appends a chunk's worth of bytes, and returns false if there were none.
    pub fn read_into(&mut self, output: &mut Vec<u8>) -> Result<bool> {
        output.reserve(CHUNK_BYTES);
        let count = (&mut self.input).take(CHUNK_BYTES as u64).read_to_end(output);
        let count = count.with_context(|| match self.compression {
            Some(name) => format!("cannot unpack the {name} data; if it is damaged, copy it again"),
            None => "cannot read on".into(),
        })?;
        if self.compression.is_none() {
            self.stored_bytes.update(|total| total + count as u64);
        }
        Ok(count > 0)
    }
}
