//! What every reader gives: documents, a chunk at a time.

use std::ops::Range;

/// Some documents, perhaps none.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    pub contents: Contents<'a>,
    pub parts: &'a [Part],
    /// Where the file holds these very bytes, if it does.
    pub stored_at: Option<u64>,
}

/// What lies outside a chunk's parts belongs to no document.
#[derive(Clone, Copy, Debug)]
pub enum Contents<'a> {
    Text(&'a str),
    Ids(&'a [u32]),
}

/// A document, or as much of it as this chunk holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub range: Range<usize>,
    /// Only a chunk's last part can leave its document open. The next chunk's first part then goes
    /// on with it, and may be empty.
    pub ends_document: bool,
}

/// Documents that had to be copied out of their format.
#[derive(Default)]
pub(super) struct Documents {
    pub text: String,
    parts: Vec<Part>,
    /// Whether an earlier chunk holds the start of the document that is being added.
    is_continued: bool,
}

impl Documents {
    pub fn clear(&mut self) {
        self.text.clear();
        self.parts.clear();
    }

    fn rest(&self) -> Range<usize> {
        self.parts.last().map_or(0, |part| part.range.end)..self.text.len()
    }

    /// Whether anything has been added to the current document.
    pub fn is_open(&self) -> bool {
        self.is_continued || !self.rest().is_empty()
    }

    /// Ends the current document, unless it is empty.
    pub fn end(&mut self) {
        if self.is_open() {
            self.parts.push(Part { range: self.rest(), ends_document: true });
            self.is_continued = false;
        }
    }

    pub fn chunk(&mut self) -> Chunk<'_> {
        if self.is_open() {
            self.parts.push(Part { range: self.rest(), ends_document: false });
            self.is_continued = true;
        }
        Chunk { contents: Contents::Text(&self.text), parts: &self.parts, stored_at: None }
    }
}
