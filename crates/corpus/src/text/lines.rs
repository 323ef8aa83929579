//! Runs of whole lines, each ending in `\n` alone.

use std::ops::Range;

use anyhow::{Result, anyhow};
use memchr::{memchr, memchr_iter, memrchr, memrchr2};

use super::bad_lines::{BadLines, Place};
use super::decoded::Decoded;
use super::{CHUNK_BYTES, MAX_LINE_BYTES, strip};

/// Whole lines, perhaps none, each ending in `\n`.
pub struct Run<'a> {
    pub text: &'a str,
    /// Where the file holds these very bytes, if it does.
    pub stored_at: Option<u64>,
}

pub struct Lines {
    pub input: Decoded,
    /// Where the next line lies in the file, while all before it were handed out as stored.
    offset: Option<u64>,
    lines_read: u64,
}

impl Lines {
    pub fn new(input: Decoded) -> Self {
        let is_stored = input.bytes.is_plain_file() && input.decoder.is_utf8();
        Self { offset: is_stored.then_some(input.mark as u64), input, lines_read: 0 }
    }

    /// The next lines, after the last `again` bytes of those before.
    pub fn read(&mut self, again: usize, bad: &mut BadLines) -> Result<Option<Run<'_>>> {
        let Some(mut range) = self.next_lines(again, bad)? else { return Ok(None) };
        let (first, fresh) = (self.lines_read + 1, range.start + again..range.end);
        self.lines_read += memchr_iter(b'\n', &self.input.buffer[fresh.clone()]).count() as u64;
        if bad.are_skipped() {
            range.start += self.drop_bad_lines(range.clone(), again, first, bad)?;
        }
        let lines = &self.input.buffer[range];
        let text = simdutf8::basic::from_utf8(lines).or_else(|_| {
            for (line, number) in lines[again..].split(|&byte| byte == b'\n').zip(first..) {
                bad.judge(Place::Line(number), self.input.check(line).map(drop))?;
            }
            self.input.check(lines)
        })?;
        let stored_at = self.offset.map(|offset| offset - again as u64);
        self.offset = self.offset.map(|offset| offset + fresh.len() as u64);
        Ok(Some(Run { text, stored_at }))
    }

    /// Visits those of the next lines that are not blank, and returns false at the end.
    pub fn for_each(
        &mut self,
        bad: &mut BadLines,
        mut visit: impl FnMut(&str) -> Result<()>,
    ) -> Result<bool> {
        let Some(range) = self.next_lines(0, bad)? else { return Ok(false) };
        let (lines, mut start) = (&self.input.buffer[range], 0);
        for end in memchr_iter(b'\n', lines) {
            self.lines_read += 1;
            match self.input.check(&lines[std::mem::replace(&mut start, end + 1)..end]) {
                Ok(line) if strip(line).is_empty() => {}
                line => bad.judge(Place::Line(self.lines_read), line.and_then(&mut visit))?,
            }
        }
        Ok(true)
    }

    /// Where the buffer holds the next lines, with plain endings.
    fn next_lines(&mut self, again: usize, bad: &mut BadLines) -> Result<Option<Range<usize>>> {
        let mut end = self.fill(again, bad)?;
        let Decoded { buffer, used, cr_ends_lines, .. } = &mut self.input;
        if end == *used {
            return Ok(None);
        }
        let mut start = *used - again;
        if memchr(b'\r', &buffer[*used..end]).is_some() {
            start += make_endings_plain(&mut buffer[start..end], *cr_ends_lines);
            self.offset = None;
        }
        if !buffer[start + again..end].ends_with(b"\n") {
            buffer.push(b'\n');
            (end, self.offset) = (end + 1, None);
        }
        *used = end;
        Ok(Some(start..end))
    }

    /// Leaves the good lines at the end of `range`, and returns how much shorter they are.
    fn drop_bad_lines(
        &mut self,
        range: Range<usize>,
        again: usize,
        first: u64,
        bad: &mut BadLines,
    ) -> Result<usize> {
        let (earlier, fresh) = self.input.buffer[range.clone()].split_at(again);
        let mut kept = earlier.to_vec();
        for (line, number) in fresh.split_inclusive(|&byte| byte == b'\n').zip(first..) {
            let text = self.input.check(line);
            kept.extend_from_slice(if text.is_ok() { line } else { &[] });
            if !text.as_ref().is_ok_and(|text| strip(text).is_empty()) {
                bad.judge(Place::Line(number), text.map(drop))?;
            }
        }
        self.input.buffer[range.end - kept.len()..range.end].copy_from_slice(&kept);
        self.offset = self.offset.filter(|_| kept.len() == range.len());
        Ok(range.len() - kept.len())
    }

    /// Reads until the buffer holds a whole line, and returns where a chunk's last one ends.
    fn fill(&mut self, again: usize, bad: &mut BadLines) -> Result<usize> {
        let mut searched = 0;
        loop {
            let rest = self.input.rest();
            let to = rest.len().min(searched + CHUNK_BYTES + CHUNK_BYTES / 4);
            if let Some(end) = end_of_last_line(&rest[searched..to], self.input.cr_ends_lines) {
                return Ok(self.input.used + searched + end);
            }
            searched = to.saturating_sub(1);
            if searched >= MAX_LINE_BYTES {
                self.lines_read += 1;
                let size = MAX_LINE_BYTES >> 20;
                let error = anyhow!("the line is longer than {size} MiB; break its text up");
                bad.judge(Place::Line(self.lines_read), Err(error))?;
                self.drop_line(again)?;
                (searched, self.offset) = (0, None);
            } else if to == rest.len() && !self.input.read_more(again)? {
                return Ok(self.input.buffer.len());
            }
        }
    }

    fn drop_line(&mut self, again: usize) -> Result<()> {
        let input = &mut self.input;
        loop {
            let end = memchr(if input.cr_ends_lines { b'\r' } else { b'\n' }, input.rest());
            let length = end.map_or(input.rest().len(), |end| end + 1);
            input.buffer.drain(input.used..input.used + length);
            if end.is_some() || !input.read_more(again)? {
                return Ok(());
            }
        }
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

/// Leaves the lines at the end of `lines`, and returns where they start. A CR that ends no line is
/// dropped, as TensorFlow drops it.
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
