//! Documents in pieces that can be tokenized apart, with the ids that the whole would give.

use std::mem::take;
use std::ops::Range;

use super::{CHUNK_BYTES, Chunk, Contents, Part};

/// A longer document is cut, which bounds the memory of a tokenizer and keeps all cores at work.
const PASSAGE_BYTES: usize = 64 << 10;
/// How much of the text on either side of a cut is tokenized with a passage.
const CONTEXT_BYTES: usize = 2 << 10;
const MIN_BLOCK_IDS: usize = 16;

/// A document, or a piece of a long one.
pub struct Passage {
    /// With the text around it.
    pub window: Range<usize>,
    /// Within the window. The tokens that start here are the passage's.
    pub own: Range<usize>,
    pub ends_document: bool,
}

/// What one thread tokenizes at a time.
pub enum Work {
    Text(String, Vec<Passage>),
    Ids {
        file: String,
        ids: Vec<u32>,
        parts: Vec<Part>,
    },
    /// A file of ids has ended, perhaps in the middle of a document.
    EndOfIds,
}

impl Work {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text, passages) => text.len() + size_of_val(&passages[..]),
            Self::Ids { ids, parts, .. } => size_of_val(&ids[..]) + size_of_val(&parts[..]),
            Self::EndOfIds => 0,
        }
    }
}

/// Where documents and sentences may end.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Borders {
    #[default]
    Own,
    /// Those of Google's script: the end of a file ends no document, and no line is cut.
    Googles,
}

#[derive(Default)]
pub struct Cutter {
    borders: Borders,
    /// The end of the document that is still open, of which `done` bytes have been handed on.
    open: String,
    done: usize,
    /// For a file of ids, whether its rows are blocks that were cut from one stream.
    has_blocks: Option<bool>,
    text: String,
    passages: Vec<Passage>,
    pub ready: Vec<Work>,
}

impl Cutter {
    pub fn new(borders: Borders) -> Self {
        Self { borders, ..Self::default() }
    }

    pub fn add(&mut self, Chunk { contents, parts, .. }: Chunk<'_>, file: &str) {
        match contents {
            Contents::Text(text) => {
                for Part { range, ends_document } in parts {
                    self.add_text(&text[range.clone()], *ends_document);
                }
            }
            Contents::Ids(_) if parts.is_empty() => {}
            Contents::Ids(ids) => {
                self.finish();
                let has_blocks = *self.has_blocks.get_or_insert_with(|| are_blocks(ids, parts));
                let mut parts = parts.to_vec();
                parts.iter_mut().for_each(|part| part.ends_document &= !has_blocks);
                self.ready.push(Work::Ids { file: file.into(), ids: ids.into(), parts });
            }
        }
    }

    pub fn end_file(&mut self) {
        self.ready.extend(self.has_blocks.take().map(|_| Work::EndOfIds));
        if !self.open.is_empty() {
            let goes_on = self.borders == Borders::Googles;
            self.add_text(if goes_on { "\n" } else { "" }, !goes_on);
        }
    }

    /// Makes all text ready.
    pub fn finish(&mut self) {
        self.add_text("", true);
        self.hand_on();
    }

    fn add_text(&mut self, part: &str, ends_document: bool) {
        let mut open = take(&mut self.open);
        let text = match open.is_empty() {
            true => part,
            false => {
                open.push_str(part);
                &open
            }
        };
        let mut start = take(&mut self.done);
        while let Some(cut) = self.next_cut(text, start) {
            self.push(text, start..cut, false);
            start = cut;
        }
        if !ends_document {
            let kept = text.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES));
            self.open = text[kept..].into();
            self.done = start - kept;
        } else if !text.is_empty() {
            self.push(text, start..text.len(), true);
        }
    }

    /// At the start of a line or a word if there is one, where the context matters least.
    fn next_cut(&self, text: &str, start: usize) -> Option<usize> {
        let last = text.len().checked_sub(CONTEXT_BYTES)?;
        let from = Some(start + PASSAGE_BYTES).filter(|&from| from < last)?;
        let near = &text.as_bytes()[from..last.min(from + PASSAGE_BYTES)];
        if self.borders == Borders::Googles {
            return memchr::memchr(b'\n', &text.as_bytes()[from..last]).map(|it| from + it + 1);
        }
        let starts_line = |pair: &[u8]| pair[0] == b'\n' && !pair[1].is_ascii_whitespace();
        let starts_word = |pair: &[u8]| pair[1] == b' ' && !pair[0].is_ascii_whitespace();
        let found =
            near.windows(2).position(starts_line).or_else(|| near.windows(2).position(starts_word));
        Some(text.floor_char_boundary(from + found.map_or(0, |place| place + 1)))
    }

    fn push(&mut self, text: &str, own: Range<usize>, ends_document: bool) {
        let start = text.floor_char_boundary(own.start.saturating_sub(CONTEXT_BYTES));
        let end = text.ceil_char_boundary(own.end + CONTEXT_BYTES);
        let window = self.text.len()..self.text.len() + end - start;
        if self.text.is_empty() {
            self.text.reserve(CHUNK_BYTES + PASSAGE_BYTES);
        }
        self.text.push_str(&text[start..end]);
        let own = own.start - start..own.end - start;
        self.passages.push(Passage { window, own, ends_document });
        if self.text.len() >= CHUNK_BYTES {
            self.hand_on();
        }
    }

    fn hand_on(&mut self) {
        if !self.passages.is_empty() {
            self.ready.push(Work::Text(take(&mut self.text), take(&mut self.passages)));
        }
    }
}

/// Documents differ in length, unless they are padded. The last block may be short.
fn are_blocks(ids: &[u32], parts: &[Part]) -> bool {
    let [rows @ .., last] = parts else { return false };
    let length = parts[0].range.len();
    let is_padded = |row: &&Part| matches!(ids[row.range.clone()], [.., a, b] if a == b);
    length >= MIN_BLOCK_IDS
        && rows.len() + usize::from(last.range.len() == length) > 1
        && last.range.len() <= length
        && rows.iter().all(|row| row.range.len() == length)
        && 2 * parts.iter().filter(is_padded).count() < parts.len()
}
