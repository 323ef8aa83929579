//! What every reader gives: documents, a chunk at a time.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::{CHUNK_BYTES, MAX_LINE_BYTES};

/// Above the size of any vocabulary.
const MAX_ID: i64 = 1 << 24;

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

/// A row's token ids as stored, and its attention mask if it has one.
#[derive(Default)]
pub(super) struct IdRow {
    pub ids: Vec<i64>,
    pub mask: Vec<i64>,
}

impl IdRow {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.mask.clear();
    }
}

/// Documents that had to be copied out of their format. A file gives either text or ids.
#[derive(Default)]
pub(super) struct Documents {
    pub text: String,
    ids: Vec<u32>,
    holds_ids: bool,
    parts: Vec<Part>,
    /// Whether an earlier chunk holds the start of the document that is being added.
    is_continued: bool,
}

impl Documents {
    pub fn clear(&mut self) {
        self.text.clear();
        self.ids.clear();
        self.parts.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty() && self.rest().is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.text.len() + size_of_val(&self.ids[..]) >= CHUNK_BYTES
    }

    fn rest(&self) -> Range<usize> {
        self.parts.last().map_or(0, |part| part.range.end)..self.text.len() + self.ids.len()
    }

    /// Whether anything has been added to the current document.
    pub fn is_open(&self) -> bool {
        self.is_continued || !self.rest().is_empty()
    }

    /// Adds the ids that are not padding.
    pub fn add_ids(&mut self, IdRow { ids, mask }: &IdRow) -> Result<()> {
        let (masks, count) = (mask.len(), ids.len());
        ensure!(
            masks == 0 || masks == count,
            "there are {count} ids, and {masks} in attention_mask"
        );
        let kept = ids.iter().enumerate().filter(|&(at, _)| mask.get(at) != Some(&0));
        self.extend_ids(kept.map(|(_, &id)| id))
    }

    pub fn extend_ids(&mut self, ids: impl Iterator<Item = i64>) -> Result<()> {
        for id in ids {
            if !(0..MAX_ID).contains(&id) {
                bail!("{id} is not a token id");
            }
            self.ids.push(id as u32);
            self.holds_ids = true;
        }
        Ok(())
    }

    /// Forgets what has been added of the current row.
    pub fn discard(&mut self) {
        let start = self.rest().start;
        self.text.truncate(start);
        self.ids.truncate(start);
    }

    /// Ends the current document, unless it is empty.
    pub fn end(&mut self) {
        if self.is_open() {
            self.parts.push(Part { range: self.rest(), ends_document: true });
            self.is_continued = false;
        }
    }

    /// Keeps the current row as a document if it was `read`.
    pub fn end_row(&mut self, read: Result<()>) -> Result<()> {
        let read = read.and_then(|()| {
            let size = MAX_LINE_BYTES >> 20;
            let fits = self.rest().len() <= MAX_LINE_BYTES;
            ensure!(fits, "the text is longer than {size} MiB; spread it over several rows");
            Ok(())
        });
        if read.is_ok() {
            self.end()
        } else {
            self.discard()
        }
        read
    }

    pub fn chunk(&mut self) -> Chunk<'_> {
        if self.is_open() {
            self.parts.push(Part { range: self.rest(), ends_document: false });
            self.is_continued = true;
        }
        let contents = match self.holds_ids && self.text.is_empty() {
            true => Contents::Ids(&self.ids),
            false => Contents::Text(&self.text),
        };
        Chunk { contents, parts: &self.parts, stored_at: None }
    }
}
