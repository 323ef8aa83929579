//! Plain text: documents lie between blank lines, or else between end-of-text lines.

use std::ops::Range;
use std::sync::Once;

use anyhow::Result;
use memchr::{memchr, memchr_iter};

use super::bad_lines::BadLines;
use super::lines::Lines;
use super::{Chunk, Contents, Part, strip};

const END_OF_TEXT: [&str; 9] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "<|eos|>",
    "<EOS>",
    "<eod>",
    "<EOD>",
];
/// How far into a file its end-of-text lines are counted: past the ends of a few books.
const LOOK_AHEAD_BYTES: usize = 4 << 20;
/// Fewer end-of-text lines may be stray ones, unless the file has few paragraphs for each.
const ENOUGH_LINES: usize = 3;
const FEW_PARAGRAPHS: usize = 10;
/// This long after the last end-of-text line, another kind of text has begun, and blank lines count.
const REACH_BYTES: u64 = 16 << 20;

/// A line that may lie between documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Separator {
    Blank,
    EndOfText,
}

pub(super) struct Plain {
    pub lines: Lines,
    parts: Vec<Part>,
    /// The line ends and blank lines that follow an open document. They start the next chunk,
    /// since only then is it known whether they belong to it.
    undecided: usize,
    bytes: u64,
    /// What lies between its documents. `None` if its start has no end-of-text line.
    separator: Option<Separator>,
    /// Until this many bytes are read, blank lines end no document.
    blanks_count_from: u64,
    /// Where the lines that no earlier chunk held start in the last one, if only blank lines
    /// separate its documents.
    pub simple_from: Option<usize>,
}

impl Plain {
    pub fn new(mut lines: Lines) -> Result<Self> {
        let separator = separator_of(lines.input.look_ahead(LOOK_AHEAD_BYTES)?);
        let blanks_count_from =
            if separator == Some(Separator::EndOfText) { REACH_BYTES } else { 0 };
        let (parts, undecided, bytes, simple_from) = Default::default();
        Ok(Self { lines, parts, undecided, bytes, separator, blanks_count_from, simple_from })
    }

    /// Tells of the first file of each kind, since there may be thousands.
    pub fn announce(&self, name: &str) {
        static SAID: [Once; 2] = [Once::new(), Once::new()];
        let Some(separator) = self.separator else { return };
        let decision = match separator {
            Separator::EndOfText => "end-of-text lines end its documents, and blank lines do not",
            Separator::Blank => {
                "it has few end-of-text lines, so blank lines end its documents too"
            }
        };
        SAID[separator as usize].call_once(|| tracing::info!("{name}: {decision}"));
    }

    pub fn read(&mut self, bad: &mut BadLines) -> Result<Option<Chunk<'_>>> {
        let fresh = self.undecided;
        let Some(run) = self.lines.read(fresh, bad)? else { return Ok(None) };
        self.parts.clear();
        let (mut start, mut end, mut next) = ((fresh > 0).then_some(0), 0, fresh);
        let mut has_end_of_text = false;
        for_each_separator(&run.text[fresh..], |line, separator| {
            let place = self.bytes + line.start as u64;
            if fresh + line.start > next {
                start.get_or_insert(next);
                end = fresh + line.start - 1;
            }
            next = fresh + line.end;
            if separator == Separator::EndOfText {
                has_end_of_text = true;
                if self.separator == Some(Separator::EndOfText) {
                    self.blanks_count_from = place + REACH_BYTES;
                }
            } else if place < self.blanks_count_from {
                return;
            }
            // For Google's script, a file's first line may end the last document of the file before.
            if let Some(start) = start.take().or((place == 0).then_some(0)) {
                self.parts.push(Part { range: start..end, ends_document: true });
            }
        });
        if next < run.text.len() {
            start.get_or_insert(next);
            end = run.text.len() - 1;
        }
        self.parts.extend(start.map(|start| Part { range: start..end, ends_document: false }));
        self.undecided = start.map_or(0, |_| run.text.len() - end);
        self.simple_from =
            (!has_end_of_text && self.bytes >= self.blanks_count_from).then_some(fresh);
        self.bytes += (run.text.len() - fresh) as u64;
        let contents = Contents::Text(run.text);
        Ok(Some(Chunk { contents, parts: &self.parts, stored_at: run.stored_at }))
    }
}

fn separator_of(start: &[u8]) -> Option<Separator> {
    let is_line_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
    let ends = memchr_iter(b'<', start)
        .filter(|&place| start[..place].last().is_none_or(is_line_end))
        .filter_map(|place| str::from_utf8(start[place..].split(is_line_end).next()?).ok())
        .filter(|line| is_end_of_text(line))
        .take(ENOUGH_LINES)
        .count();
    let has_no_strays = || {
        let text = String::from_utf8_lossy(start);
        let lines = text.trim_end().split(if text.contains('\n') { '\n' } else { '\r' });
        let lines: Vec<_> = lines.map(strip).collect();
        let breaks = lines.array_windows().filter(|[a, b]| a.is_empty() && !b.is_empty()).count();
        let ends_file =
            start.len() < LOOK_AHEAD_BYTES && lines.last().is_some_and(|it| is_end_of_text(it));
        ends_file || breaks <= ends * FEW_PARAGRAPHS
    };
    (ends > 0).then(|| match ends == ENOUGH_LINES || has_no_strays() {
        true => Separator::EndOfText,
        false => Separator::Blank,
    })
}

pub(super) fn is_end_of_text(line: &str) -> bool {
    line.starts_with('<') && END_OF_TEXT.contains(&line.trim_end())
}

/// Visits each blank line and end-of-text line, with its line end.
pub fn for_each_separator(text: &str, mut visit: impl FnMut(Range<usize>, Separator)) {
    const WINDOW: usize = 32;
    let mut look_at = |start: usize| {
        let Some(length) = memchr(b'\n', &text.as_bytes()[start..]) else { return };
        let line = &text[start..start + length];
        if strip(line).is_empty() {
            visit(start..start + length + 1, Separator::Blank);
        } else if is_end_of_text(line) {
            visit(start..start + length + 1, Separator::EndOfText);
        }
    };
    // Only a line that starts with `<`, a space, a control or more than ASCII may be one.
    let may_be =
        |before: u8, first: u8| (before == b'\n') & ((first as i8 <= b' ' as i8) | (first == b'<'));
    // This test vectorizes, and spares looking at most lines.
    let is_dull = |bytes: &[u8; WINDOW + 1]| {
        (0..WINDOW).fold(0, |any, at| any | u8::from(may_be(bytes[at], bytes[at + 1]))) == 0
    };
    look_at(0);
    for offset in (0..text.len()).step_by(WINDOW) {
        let rest = &text.as_bytes()[offset..];
        if !rest.first_chunk().is_some_and(is_dull) {
            let pairs = rest.array_windows::<2>().take(WINDOW).zip(offset + 1..);
            for (_, start) in pairs.filter(|(pair, _)| may_be(pair[0], pair[1])) {
                look_at(start);
            }
        }
    }
}
