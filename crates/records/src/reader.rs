//! Reads the records of a file in order, unpacking gzip and zlib on the way.

use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::BLOCK_RECORDS;
use coord_os::files::cannot_read;
use flate2::read::{MultiGzDecoder, ZlibDecoder};

use crate::frame::{self, CUT_SHORT, FRAME_BYTES, HEADER_BYTES};

const READ_BYTES: usize = 256 << 10;
pub(crate) const MAX_BLOCK_BYTES: u64 = 256 << 20;

/// How every error names the record that it is about.
pub fn place(path: &Path, offset: u64) -> String {
    format!("{}: byte offset {offset}", path.display())
}

pub(crate) fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| cannot_read(path))
}

/// Whether the file starts as a TFRecord file does, perhaps a compressed one, whatever its name.
pub fn is_tfrecord(path: impl AsRef<Path>) -> Result<bool> {
    Reader::open(path.as_ref()).map(starts_as_tfrecord)
}

/// Likewise, of any stream.
pub fn starts_as_tfrecord(mut reader: Reader) -> bool {
    let mut header = [0; HEADER_BYTES];
    let is_read = reader.input.read_exact(&mut header).is_ok();
    // No text has a small 64-bit length in front, so a shard damaged there is still a shard.
    is_read && (frame::is_header(&header) || header[2..8] == [0; 6])
}

/// A stream of records, whose errors name the file and the byte offset. In a compressed file,
/// offsets count unpacked bytes.
pub struct Reader {
    input: Box<dyn Read + Send>,
    is_compressed: bool,
    path: PathBuf,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    used: usize,
    /// The offset of `buffer[used]`.
    offset: u64,
    /// A failed read waits until the bytes before it are used up.
    failure: Option<std::io::Error>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(open(path)?, path)
    }

    /// Reads `input`, calling it `path` in messages.
    pub fn new(mut input: impl Read + Send + 'static, path: &Path) -> Result<Self> {
        let mut start = Vec::new();
        (input.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut start))
            .with_context(|| cannot_read(path))?;
        let is_plain = start.first_chunk().is_some_and(frame::is_header);
        let magic = start.first_chunk().filter(|_| !is_plain).map(|&two| u16::from_be_bytes(two));
        let input = Cursor::new(start).chain(input);
        Ok(match magic {
            Some(0x1f8b) => Self::of_stream(MultiGzDecoder::new(input), true, path, 0),
            Some(header) if header & 0x8f20 == 0x0800 && header % 31 == 0 => {
                Self::of_stream(ZlibDecoder::new(input), true, path, 0)
            }
            _ => Self::of_stream(input, false, path, 0),
        })
    }

    /// Reads the bytes `part` of `data`, which is the file `path` or its unpacked copy.
    pub(crate) fn open_at(data: &Path, path: &Path, part: Range<u64>) -> Result<Self> {
        let mut file = open(data)?;
        file.seek(SeekFrom::Start(part.start)).with_context(|| place(path, part.start))?;
        Ok(Self::of_stream(file.take(part.end - part.start), false, path, part.start))
    }

    fn of_stream(
        input: impl Read + Send + 'static,
        is_compressed: bool,
        path: &Path,
        offset: u64,
    ) -> Self {
        let input = Box::new(input);
        let path = path.to_owned();
        Self { input, is_compressed, path, buffer: Vec::new(), used: 0, offset, failure: None }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    /// Where the next record starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next payload, with its checksums verified, or `None` at the end of the file.
    pub fn read(&mut self) -> Result<Option<&[u8]>> {
        Ok(self.read_framed()?.map(frame::payload_of))
    }

    /// The next record as it is stored, with its checksums verified.
    pub(crate) fn read_framed(&mut self) -> Result<Option<&[u8]>> {
        let Some(length) = self.record_after(0)? else { return Ok(None) };
        frame::check_payload(&self.buffer[self.used..][..length])
            .with_context(|| place(&self.path, self.offset))?;
        Ok(Some(self.take(length)))
    }

    /// Whole blocks of about `wanted` bytes, whose payloads' checksums are left to the caller.
    /// After an error they hold the records that came before it.
    pub(crate) fn read_blocks(&mut self, wanted: usize) -> (Vec<Block<'_>>, Result<()>) {
        let mut sizes = Vec::new();
        let mut total = 0;
        let mut outcome = Ok(true);
        while total < wanted && matches!(outcome, Ok(true)) {
            let mut bytes = 0;
            let mut records = 0;
            outcome = self.measure_block(total, &mut bytes, &mut records);
            sizes.extend((records > 0).then_some((bytes, records)));
            total += bytes;
        }
        let mut offset = self.offset;
        let mut rest = self.take(total);
        let blocks = sizes.into_iter().map(|(size, records)| {
            let bytes;
            (bytes, rest) = rest.split_at(size);
            offset += size as u64;
            Block { offset: offset - size as u64, bytes, records }
        });
        (blocks.collect(), outcome.map(|_| ()))
    }

    /// Returns whether the block that starts `ahead` bytes on is full.
    fn measure_block(&mut self, ahead: usize, bytes: &mut usize, count: &mut u64) -> Result<bool> {
        while *count < BLOCK_RECORDS {
            let Some(length) = self.record_after(ahead + *bytes)? else { return Ok(false) };
            ensure!(
                (*bytes + length) as u64 <= MAX_BLOCK_BYTES,
                "{}: {BLOCK_RECORDS} records may take {MAX_BLOCK_BYTES} bytes at most",
                place(&self.path, self.offset + ahead as u64)
            );
            *bytes += length;
            *count += 1;
        }
        Ok(true)
    }

    fn take(&mut self, bytes: usize) -> &[u8] {
        self.offset += bytes as u64;
        self.used += bytes;
        &self.buffer[self.used - bytes..self.used]
    }

    /// Buffers the record that starts `ahead` bytes on, and returns its framed length.
    fn record_after(&mut self, ahead: usize) -> Result<Option<usize>> {
        let offset = self.offset + ahead as u64;
        self.buffer_record(ahead, offset == 0).with_context(|| place(&self.path, offset))
    }

    #[inline]
    fn buffer_record(&mut self, ahead: usize, is_first: bool) -> Result<Option<usize>> {
        if self.fill(ahead + HEADER_BYTES)? == ahead {
            return Ok(None);
        }
        let header = self.buffer[self.used + ahead..].first_chunk().context(CUT_SHORT)?;
        ensure!(
            !is_first || frame::is_header(header),
            "this is not a TFRecord file, or its first record is damaged"
        );
        let length = frame::payload_length(header)? + FRAME_BYTES;
        ensure!(self.fill(ahead + length)? >= ahead + length, CUT_SHORT);
        Ok(Some(length))
    }

    /// Tries to have `wanted` unused bytes in the buffer, and returns how many there are.
    #[inline]
    fn fill(&mut self, wanted: usize) -> Result<usize> {
        if self.buffer.len() - self.used < wanted {
            self.read_more(wanted)?;
        }
        Ok(self.buffer.len() - self.used)
    }

    fn read_more(&mut self, wanted: usize) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        if self.failure.is_none() {
            let more = READ_BYTES.max(wanted - self.buffer.len());
            self.buffer.reserve(more);
            self.failure = (&mut self.input).take(more as u64).read_to_end(&mut self.buffer).err();
        }
        match self.failure.take_if(|_| self.buffer.len() < wanted) {
            Some(error) if self.is_compressed => Err(error).context(
                "the compressed data (gzip or zlib) is damaged or cut short; copy the file again",
            ),
            Some(error) => Err(error.into()),
            None => Ok(()),
        }
    }
}

/// Up to [`BLOCK_RECORDS`] framed records, whose lengths have been checked.
pub(crate) struct Block<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
    pub records: u64,
}
