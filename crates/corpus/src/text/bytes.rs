//! A file's bytes, unpacked if they are compressed. Contents decide that, never names.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail};

use super::{CHUNK_BYTES, STANDARD_INPUT, is_stream};

const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;
const START_BYTES: u64 = 64 << 10;

pub struct Bytes {
    input: Box<dyn Read>,
    compression: Option<&'static str>,
    is_stream: bool,
    start: Vec<u8>,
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
        if !path.exists()
            && let Ok(target) = path.read_link()
        {
            let is_annexed = target.components().any(|part| part.as_os_str() == "annex");
            let step = if is_annexed { "run `git annex get`" } else { "download it again" };
            bail!("it is a link to {}, which is not there; {step}", target.display());
        }
        Ok(Self { is_stream: is_stream(path), ..Self::of_stream(Box::new(File::open(path)?))? })
    }

    pub fn of_stream(mut input: Box<dyn Read>) -> Result<Self> {
        let mut start = Vec::new();
        input.by_ref().take(10).read_to_end(&mut start)?;
        let stored_bytes = Rc::new(Cell::new(0));
        let whole = Box::new(Cursor::new(start.clone()).chain(input));
        let counted = |whole| Counted(whole, stored_bytes.clone());
        let (compression, mut input): (_, Box<dyn Read>) = match start[..] {
            [0x1f, 0x8b, 8, ..] => {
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
        let mut start = Vec::new();
        let read = input.by_ref().take(START_BYTES).read_to_end(&mut start);
        read.map_err(|error| explain(error, compression))?;
        let input = Box::new(Cursor::new(start.clone()).chain(input));
        Ok(Self { input, compression, is_stream: true, start, stored_bytes })
    }

    /// The first bytes, unpacked. Reading gives them too.
    pub fn start(&self) -> &[u8] {
        &self.start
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
        Ok(self.note(count)? > 0)
    }

    fn note(&self, count: io::Result<usize>) -> io::Result<usize> {
        let count = count.map_err(|error| explain(error, self.compression))?;
        if self.compression.is_none() {
            self.stored_bytes.update(|total| total + count as u64);
        }
        Ok(count)
    }
}

impl Read for Bytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer);
        self.note(count)
    }
}

fn explain(error: io::Error, compression: Option<&str>) -> io::Error {
    let Some(name) = compression.filter(|_| error.kind() != io::ErrorKind::Interrupted) else {
        return error;
    };
    io::Error::other(format!(
        "cannot unpack the {name} data ({error}); if it is damaged, copy it again"
    ))
}
