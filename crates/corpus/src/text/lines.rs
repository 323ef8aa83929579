//! Bytes to runs of whole lines of UTF-8, each ending in `\n` alone.

use anyhow::{Context, Result, anyhow, bail, ensure};
use memchr::{memchr, memchr_iter, memrchr, memrchr2};

use super::bytes::Bytes;
use super::encoding::Decoding;
use super::{CHUNK_BYTES, MAX_LINE_BYTES};

/// Whole lines, perhaps none, each ending in `\n`.
pub struct Run<'a> {
    pub text: &'a str,
    /// Where the file holds these very bytes, if it does.
    pub stored_at: Option<u64>,
}

pub struct Lines {
    bytes: Bytes,
    decoding: Decoding,
    /// Decoded, and handed out up to `used`.
    buffer: Vec<u8>,
    used: usize,
    /// Where `buffer[used]` lies in a plain UTF-8 file.
    offset: u64,
    /// Whether what was handed out so far is what the file holds.
    is_stored: bool,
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
            is_stored: true,
            lines_read: 0,
            at_end,
            cr_ends_lines,
        })
    }

    /// The first `wanted` bytes or more, if the file has them, until something is read.
    pub fn look_ahead(&mut self, wanted: usize) -> Result<&[u8]> {
        while self.buffer.len() < wanted && !self.at_end {
            self.read_more()?;
        }
        Ok(&self.buffer)
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes.stored_bytes()
    }

    /// The next lines, after the last `again` bytes of those before.
    pub fn read(&mut self, again: usize) -> Result<Option<Run<'_>>> {
        let end = self.fill(again).with_context(|| format!("line {}", self.lines_read + 1))?;
        if end == self.used {
            return Ok(None);
        }
        let (mut start, offset) = (self.used - again, self.offset.saturating_sub(again as u64));
        self.offset += (end - self.used) as u64;
        if memchr(b'\r', &self.buffer[self.used..end]).is_some() {
            start += make_endings_plain(&mut self.buffer[start..end], self.cr_ends_lines);
            self.is_stored = false;
        }
        self.used = end;
        if !self.buffer[start + again..end].ends_with(b"\n") {
            self.buffer.push(b'\n');
            (self.used, self.is_stored) = (end + 1, false);
        }
        let lines = &self.buffer[start..self.used];
        let lines_in = |end| memchr_iter(b'\n', &lines[again..end]).count();
        let text = simdutf8::compat::from_utf8(lines).map_err(|error| {
            let line = self.lines_read + lines_in(error.valid_up_to());
            anyhow!("line {}: {}", line + 1, self.decoding.explain(lines))
        })?;
        self.lines_read += lines_in(lines.len());
        let is_stored = self.bytes.is_plain_file() && !matches!(self.decoding, Decoding::From(_));
        Ok(Some(Run { text, stored_at: (is_stored && self.is_stored).then_some(offset) }))
    }

    /// Visits the lines of the next chunk, and returns false at the end. Errors gain their line.
    pub fn for_each(&mut self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<bool> {
        let first = self.lines_read + 1;
        let Some(run) = self.read(0)? else { return Ok(false) };
        for (line, number) in run.text.lines().zip(first..) {
            visit(line).with_context(|| format!("line {number}"))?;
        }
        Ok(true)
    }

    /// Reads until the buffer holds a whole line, and returns where a chunk's last one ends.
    fn fill(&mut self, again: usize) -> Result<usize> {
        let mut searched = 0;
        loop {
            let from = self.used + searched;
            let to = self.buffer.len().min(from + CHUNK_BYTES + CHUNK_BYTES / 4);
            if let Some(end) = end_of_last_line(&self.buffer[from..to], self.cr_ends_lines) {
                return Ok(from + end);
            }
            searched = (to - self.used).saturating_sub(1);
            ensure!(
                searched < MAX_LINE_BYTES,
                "the line is longer than {} MiB; break it up, as with `fold -s -w 10000`",
                MAX_LINE_BYTES >> 20
            );
            if to == self.buffer.len() {
                if self.at_end {
                    return Ok(to);
                }
                self.buffer.drain(..self.used - again);
                self.used = again;
                self.read_more()?;
            }
        }
    }

    fn read_more(&mut self) -> Result<()> {
        let start = self.buffer.len();
        self.at_end = !self.bytes.read_into(&mut self.buffer)?;
        self.decoding.decode(&mut self.buffer, start);
        Ok(())
    }
}

fn end_of_last_line(bytes: &[u8], cr_ends_lines: bool) -> Option<usize> {
    // A CR in the last place may be the first half of a CRLF.
    let place = match cr_ends_lines {
        true => memrchr2(b'\n', b'\r', bytes.strip_suffix(b"\r").unwrap_or(bytes)),
        false => memrchr(b'\n', bytes),
    };
    place.map(|place| place + 1)
}

/// Leaves the lines at the end of `lines`, without CRs, and returns where they start.
fn make_endings_plain(lines: &mut [u8], cr_ends_lines: bool) -> usize {
    let (mut end, mut start) = (lines.len(), lines.len());
    while let Some(place) = memrchr(b'\r', &lines[..end]) {
        let before_lf = place + 1 < end && lines[place + 1] == b'\n';
        start -= end - (place + 1);
        lines.copy_within(place + 1..end, start);
        if cr_ends_lines && !before_lf {
            start -= 1;
            lines[start] = b'\n';
        }
        end = place;
    }
    lines.copy_within(..end, start - end);
    start - end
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
