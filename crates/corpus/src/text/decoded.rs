//! A window on a file's bytes as UTF-8, which is yet to be checked.

use anyhow::{Context, Error, Result, anyhow};
use coord_os::text::{Decoder, Encoding};
use memchr::memchr_iter;

use super::bytes::Bytes;

/// Takes the names that browsers know, and Python's for the same encodings.
pub fn encoding_by_name(name: &str) -> Result<&'static Encoding> {
    let label = name.to_lowercase().replace('_', "-");
    let label = match label.as_str() {
        "cp932" => "shift-jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        "latin-1" => "latin1",
        "utf-8-sig" => "utf-8",
        "utf-16-le" | "utf16" => "utf-16le",
        "utf-16-be" => "utf-16be",
        label => label,
    };
    Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| {
        format!("--encoding {name} is unknown; give a name such as gb18030, big5 or windows-1252")
    })
}

/// Old Macs end lines with CR.
pub fn cr_ends_lines(start: &[u8]) -> bool {
    let after_text = |&place: &usize| place > 0 && start[place - 1] != b'\r';
    memchr_iter(b'\r', start).filter(after_text).count() > 2 * memchr_iter(b'\n', start).count()
}

pub struct Decoded {
    pub bytes: Bytes,
    pub decoder: Decoder,
    pub buffer: Vec<u8>,
    /// How much of the buffer the reader is done with.
    pub used: usize,
    /// The length of the byte-order mark.
    pub mark: usize,
    pub cr_ends_lines: bool,
    at_end: bool,
}

impl Decoded {
    pub fn new(mut bytes: Bytes, encoding: Option<&str>) -> Result<Self> {
        let named = encoding.map(encoding_by_name).transpose()?;
        let (mut decoder, mark) = Decoder::new(bytes.start(), named);
        let mut buffer = Vec::new();
        bytes.read_into(&mut buffer)?;
        buffer.drain(..mark);
        decoder.decode(&mut buffer, 0, false);
        let cr_ends_lines = cr_ends_lines(&buffer);
        Ok(Self { bytes, decoder, buffer, used: 0, mark, cr_ends_lines, at_end: false })
    }

    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    /// At least `wanted` bytes of the rest, if the file has them.
    pub fn look_ahead(&mut self, wanted: usize) -> Result<&[u8]> {
        while self.rest().len() < wanted && self.read_more(0)? {}
        Ok(self.rest())
    }

    /// Forgets what is used, but for its last `keep` bytes. Returns false if the rest is all.
    pub fn read_more(&mut self, keep: usize) -> Result<bool> {
        if self.at_end {
            return Ok(false);
        }
        self.buffer.drain(..self.used - keep);
        self.used = keep;
        let start = self.buffer.len();
        self.at_end = !self.bytes.read_into(&mut self.buffer)?;
        self.decoder.decode(&mut self.buffer, start, self.at_end);
        Ok(true)
    }

    /// Uses up `count` bytes, and returns how many lines ended in them.
    pub fn advance(&mut self, count: usize) -> u64 {
        let line_end = if self.cr_ends_lines { b'\r' } else { b'\n' };
        self.used += count;
        memchr_iter(line_end, &self.buffer[self.used - count..self.used]).count() as u64
    }

    pub fn check<'a>(&self, bytes: &'a [u8]) -> Result<&'a str> {
        simdutf8::basic::from_utf8(bytes).map_err(|_| self.bad_bytes())
    }

    fn bad_bytes(&self) -> Error {
        match self.decoder.is_utf8() {
            true => anyhow!(
                "the text is not UTF-8; if the whole file has another encoding, name that with \
                 --encoding, as in --encoding gb18030"
            ),
            false => anyhow!("the text is not valid {}; check --encoding", self.decoder.name()),
        }
    }
}
