//! Any text as Google's script reads it: sentences on lines, and blank lines between documents.

use anyhow::{Result, bail};

use super::lines::Run;
use super::plain::is_end_of_text;
use super::running::SentenceSplitter;
use super::{Contents, Reader, Text, strip};

pub struct FlatText {
    text: Text,
    splitter: Option<SentenceSplitter>,
    lines: String,
}

impl FlatText {
    pub fn new(text: Text, split_sentences: bool) -> Self {
        let splitter = split_sentences.then(SentenceSplitter::default);
        Self { text, splitter, lines: String::new() }
    }

    pub fn bytes_read(&self) -> u64 {
        self.text.bytes_read()
    }

    pub fn read(&mut self) -> Result<Option<Run<'_>>> {
        self.lines.clear();
        let Some(chunk) = self.text.read()? else {
            let rest = self.splitter.as_mut().and_then(SentenceSplitter::finish);
            return Ok(rest.map(|text| Run { text, stored_at: None }));
        };
        let Contents::Text(text) = chunk.contents else {
            bail!("{} holds token ids, and text is expected here", self.text.name);
        };
        let parts = chunk.parts.to_vec();
        let mut stored_at = chunk.stored_at;
        self.lines.push_str(text);
        if let Reader::Plain(plain) = &self.text.reader
            && let Some(fresh) = plain.simple_from
        {
            self.lines.drain(..fresh);
            stored_at = stored_at.map(|start| start + fresh as u64);
        } else {
            let text = std::mem::take(&mut self.lines);
            for part in parts {
                push_lines(&text[part.range], &mut self.lines);
                self.lines.extend(part.ends_document.then_some('\n'));
            }
            stored_at = None;
        }
        Ok(Some(match &mut self.splitter {
            Some(splitter) => Run { text: splitter.split(&self.lines), stored_at: None },
            None => Run { text: &self.lines, stored_at },
        }))
    }
}

/// Appends the lines of a document, but for those that would end it.
fn push_lines(document: &str, lines: &mut String) {
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\n', b'\r', document.as_bytes()).chain([document.len()]) {
        let line = &document[start..end];
        if !strip(line).is_empty() && !is_end_of_text(line) {
            lines.extend([line, "\n"]);
        }
        start = end + 1;
    }
}
