//! Bytes to runs of whole lines of UTF-8, each ending in `\n` alone.

use anyhow::{Context, Result, anyhow, bail, ensure};
use memchr::{memchr, memchr_iter, memrchr, memrchr2};

use super::bytes::Bytes;
use super::encoding::Decoding;
use super::{Chunk, MAX_LINE_BYTES};

pub struct Lines {
    bytes: Bytes,
    decoding: Decoding,
    /// Decoded, and handed out up to `used`.
    buffer: Vec<u8>,
    used: usize,
    /// Where `buffer[used]` lies in a plain UTF-8 file.
    offset: u64,
    /// The last chunk, if its line endings had to be changed.
    rewritten: Vec<u8>,
    lines_read: usize,
    at_end: bool,
    /// Old Macs end lines with CR. In other files a CR is dropped, as TensorFlow drops it.
    cr_ends_lines: bool,
}

impl Lines {
    pub fn new(mut bytes: Bytes, encoding: Option<&str>) -> Result<Self> {
        let mut buffer = Vec::new();
        bytes.read_into(&mut buffer)?;
        refuse_archives(&buffer)?;
        let (mut decoding, mark) = Decoding::choose(&buffer, encoding)?;
        buffer.drain(..mark);
        let at_end = buffer.is_empty();
        decoding.decode(&mut buffer, 0);
        ensure!(
            memchr_iter(0, &buffer).count() <= 1 + buffer.len() / 10,
            "the file is binary, not text"
        );
        let after_text = |&place: &usize| place > 0 && buffer[place - 1] != b'\r';
        let cr_ends_lines = memchr_iter(b'\r', &buffer).filter(after_text).count()
            > 2 * memchr_iter(b'\n', &buffer).count();
        Ok(Self {
            bytes,
            decoding,
            buffer,
            used: 0,
            offset: mark as u64,
            rewritten: Vec::new(),
            lines_read: 0,
            at_end,
            cr_ends_lines,
        })
    }

    /// The first bytes, until something is read.
    pub fn start(&self) -> &[u8] {
        &self.buffer
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes.stored_bytes()
    }

    pub fn read(&mut self) -> Result<Option<Chunk<'_>>> {
        self.buffer.drain(..self.used);
        self.used = self.fill().with_context(|| format!("line {}", self.lines_read + 1))?;
        let mut lines = &self.buffer[..self.used];
        if lines.is_empty() {
            return Ok(None);
        }
        let is_stored = self.bytes.is_plain_file() && !matches!(self.decoding, Decoding::From(_));
        let mut stored_at = is_stored.then_some(self.offset);
        self.offset += lines.len() as u64;
        if memchr(b'\r', lines).is_some() || !lines.ends_with(b"\n") {
            with_plain_endings(lines, self.cr_ends_lines, &mut self.rewritten);
            (lines, stored_at) = (&self.rewritten, None);
        }
        let text = simdutf8::compat::from_utf8(lines).map_err(|error| {
            let line = self.lines_read + memchr_iter(b'\n', &lines[..error.valid_up_to()]).count();
            anyhow!("line {}: {}", line + 1, self.decoding.explain(lines))
        })?;
        self.lines_read += memchr_iter(b'\n', lines).count();
        Ok(Some(Chunk { text, stored_at }))
    }

    /// Visits the lines of the next chunk, and returns false at the end. Errors gain their line.
    pub fn for_each(&mut self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<bool> {
        let first = self.lines_read + 1;
        let Some(chunk) = self.read()? else { return Ok(false) };
        for (line, number) in chunk.text.lines().zip(first..) {
            visit(line).with_context(|| format!("line {number}"))?;
        }
        Ok(true)
    }

    /// Reads until the buffer holds a whole line, and returns where its last one ends.
    fn fill(&mut self) -> Result<usize> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.end_of_last_line(searched) {
                return Ok(end);
            }
            if self.at_end {
                return Ok(self.buffer.len());
            }
            ensure!(
                self.buffer.len() <= MAX_LINE_BYTES,
                "the line is longer than {} MiB; break it up, as with `fold -s -w 10000`",
                MAX_LINE_BYTES >> 20
            );
            let start = self.buffer.len();
            self.at_end = !self.bytes.read_into(&mut self.buffer)?;
            self.decoding.decode(&mut self.buffer, start);
            searched = start.saturating_sub(1);
        }
    }

    fn end_of_last_line(&self, from: usize) -> Option<usize> {
        let rest = &self.buffer[from..];
        // A CR in the last place may be the first half of a CRLF.
        let place = match self.cr_ends_lines {
            true => memrchr2(b'\n', b'\r', rest.strip_suffix(b"\r").unwrap_or(rest)),
            false => memrchr(b'\n', rest),
        };
        place.map(|place| from + place + 1)
    }
}

fn with_plain_endings(lines: &[u8], cr_ends_lines: bool, output: &mut Vec<u8>) {
    output.clear();
    let mut start = 0;
    for place in memchr_iter(b'\r', lines) {
        output.extend_from_slice(&lines[start..place]);
        start = place + 1;
        if cr_ends_lines && lines.get(start) != Some(&b'\n') {
            output.push(b'\n');
        }
    }
    output.extend_from_slice(&lines[start..]);
    if !output.ends_with(b"\n") {
        output.push(b'\n');
    }
}

fn refuse_archives(start: &[u8]) -> Result<()> {
    let kind = match start {
        [b'P', b'K', 3, 4, ..] => "a zip archive",
        [b'7', b'z', 0xbc, 0xaf, ..] => "a 7z archive",
        [0x04, 0x22, 0x4d, 0x18, ..] => "compressed with lz4",
        [0x1f, 0x8b, ..] => "compressed twice",
        [b'P', b'A', b'R', b'1', 0x15, ..] => "compressed Parquet",
        _ if matches!(start.get(257..263), Some(b"ustar\0" | b"ustar ")) && start.contains(&0) => {
            "a tar archive"
        }
        _ => return Ok(()),
    };
    bail!("the file is {kind}; unpack it first")
}
