//! Uni-Core's data: an LMDB file whose values are pickled lines of text.
//!
//! The file is a B+tree of pages. This walks it in key order, holding one page for each level.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::pickle::Pickle;
use crate::tensors::read_range;

const MAGIC: u64 = 0xbeef_c0de;
const META_BYTES: u64 = 160;
const BRANCH_PAGE: u64 = 1;
const LEAF_PAGE: u64 = 2;
const OVERFLOW_PAGE: u64 = 4;
const VALUE_OVERFLOWS: u64 = 1;
const NODE_HEADER_BYTES: usize = 8;
/// LMDB's own limit.
const MAX_DEPTH: usize = 32;
const MAX_VALUE_BYTES: u64 = 64 << 20;
const DAMAGED: &str = "it is damaged; copy or create the file again";

/// A little-endian number.
fn field(bytes: &[u8], at: usize, width: usize) -> Result<u64> {
    let mut number = [0; 8];
    number[..width].copy_from_slice(bytes.get(at..at + width).context(DAMAGED)?);
    Ok(u64::from_le_bytes(number))
}

/// How the two versions of the format lay out a page.
#[derive(Clone, Copy)]
struct Format {
    version: u64,
    header_bytes: usize,
    /// What offsets within a page count from.
    base: usize,
    value_alignment: usize,
}

/// Of LMDB 0.9 and of LMDB 1.
const FORMATS: [Format; 2] = [
    Format { version: 1, header_bytes: 16, base: 0, value_alignment: 1 },
    Format { version: 3, header_bytes: 24, base: 24, value_alignment: 2 },
];

/// One of the two pages that describe the last two transactions.
struct Meta {
    format: Format,
    page_bytes: u64,
    entries: u64,
    root: u64,
    transaction: u64,
}

impl Meta {
    fn latest(file: &File) -> Result<Self> {
        let first = Self::read(file, 0)?;
        let second = Self::read(file, first.page_bytes)?;
        Ok(if second.transaction > first.transaction { second } else { first })
    }

    fn read(file: &File, offset: u64) -> Result<Self> {
        let page = read_range(file, offset, META_BYTES).unwrap_or_default();
        let has_magic =
            |format: &Format| field(&page, format.header_bytes, 4).is_ok_and(|word| word == MAGIC);
        let format = FORMATS.into_iter().find(has_magic).context("it is not a 64-bit LMDB file")?;
        let meta = &page[format.header_bytes..];
        let version = field(meta, 4, 4)?;
        let page_bytes = field(meta, 24, 4)?;
        ensure!(version == format.version, "its format version {version} is unknown");
        ensure!(page_bytes.is_power_of_two() && (256..=1 << 16).contains(&page_bytes), DAMAGED);
        Ok(Self {
            format,
            page_bytes,
            entries: field(meta, 104, 8)?,
            root: field(meta, 112, 8)?,
            transaction: field(meta, 128, 8)?,
        })
    }
}

struct Page {
    offset: u64,
    bytes: Vec<u8>,
    kind: u64,
    unvisited: std::ops::Range<usize>,
}

/// The texts of an LMDB file, in the byte order of their keys. An error ends them.
pub struct LmdbTexts {
    path: PathBuf,
    file: File,
    meta: Meta,
    /// From the root to the current page.
    trail: Vec<Page>,
    texts_left: u64,
    /// A tree visits no page twice, so a walk that needs more has met a loop.
    pages_left: u64,
}

impl LmdbTexts {
    /// `path` is the file, or the folder that holds it as `data.mdb`.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("data.mdb") } else { path.into() };
        Self::start(path.clone()).with_context(|| coord_os::files::cannot_read(&path))
    }

    fn start(path: PathBuf) -> Result<Self> {
        let file = File::open(&path)?;
        let meta = Meta::latest(&file)?;
        let texts_left = meta.entries;
        let pages_left = file.metadata()?.len() / meta.page_bytes;
        let mut texts = Self { path, file, meta, trail: Vec::new(), texts_left, pages_left };
        if texts_left > 0 {
            texts.descend(texts.meta.root)?;
        }
        Ok(texts)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn read_page(&mut self, number: u64) -> Result<Page> {
        self.pages_left = self.pages_left.checked_sub(1).context(DAMAGED)?;
        let offset = number.checked_mul(self.meta.page_bytes).context(DAMAGED)?;
        let bytes = read_range(&self.file, offset, self.meta.page_bytes)?;
        ensure!(field(&bytes, 0, 8)? == number, "the page at byte {offset}: {DAMAGED}");
        let Format { header_bytes, base, .. } = self.meta.format;
        let kind = field(&bytes, header_bytes - 6, 2)? & 0x7f;
        let free_from = field(&bytes, header_bytes - 4, 2)? as usize + base;
        Ok(Page { offset, kind, unvisited: 0..free_from.saturating_sub(header_bytes) / 2, bytes })
    }

    fn descend(&mut self, number: u64) -> Result<()> {
        let page = self.read_page(number)?;
        ensure!(
            matches!(page.kind, BRANCH_PAGE | LEAF_PAGE) && self.trail.len() < MAX_DEPTH,
            "the page at byte {}: {DAMAGED}",
            page.offset
        );
        self.trail.push(page);
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<String>> {
        let Format { header_bytes, base, .. } = self.meta.format;
        while let Some(page) = self.trail.last_mut() {
            let Some(index) = page.unvisited.next() else {
                self.trail.pop();
                continue;
            };
            let node = field(&page.bytes, header_bytes + 2 * index, 2)? as usize + base;
            if page.kind == BRANCH_PAGE {
                let child = field(&page.bytes, node, 6)?;
                self.descend(child)?;
                continue;
            }
            self.texts_left = self.texts_left.checked_sub(1).context(DAMAGED)?;
            let page = self.trail.pop().expect("it was just seen");
            let text = self.text_of(page.bytes.get(node..).context(DAMAGED)?);
            let offset = page.offset + node as u64;
            self.trail.push(page);
            return text.map(Some).with_context(|| format!("the entry at byte {offset}"));
        }
        ensure!(self.texts_left == 0, "{} entries are missing, so {DAMAGED}", self.texts_left);
        Ok(None)
    }

    /// `node` starts with a leaf's entry: the value's size, flags, the key's size, key and value.
    fn text_of(&mut self, node: &[u8]) -> Result<String> {
        let size = field(node, 0, 4)?;
        let key_bytes = field(node, 6, 2)? as usize;
        let key = node.get(NODE_HEADER_BYTES..NODE_HEADER_BYTES + key_bytes).context(DAMAGED)?;
        let start =
            NODE_HEADER_BYTES + key_bytes.next_multiple_of(self.meta.format.value_alignment);
        ensure!(size <= MAX_VALUE_BYTES, "it has {size} bytes, and the limit is {MAX_VALUE_BYTES}");
        let pickle = match field(node, 4, 2)? {
            0 => Pickle::read(node.get(start..start + size as usize).context(DAMAGED)?),
            VALUE_OVERFLOWS => {
                let page = self.read_page(field(node, start, 8)?)?;
                ensure!(page.kind == OVERFLOW_PAGE, DAMAGED);
                let offset = page.offset + self.meta.format.header_bytes as u64;
                Pickle::read(&read_range(&self.file, offset, size)?[..])
            }
            _ => bail!("it is a named database or a duplicate key. Store one value under each key"),
        };
        pickle.and_then(Pickle::into_text).with_context(|| format!("key {}", key.escape_ascii()))
    }
}

impl Iterator for LmdbTexts {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let text = self.advance().with_context(|| self.path.display().to_string());
        if text.is_err() {
            self.trail = Vec::new();
            self.texts_left = 0;
        }
        text.transpose()
    }
}
