//! WikiExtractor's output: each article lies between `<doc id=…>` and `</doc>`, title first.

use anyhow::{Result, ensure};

use super::bad_lines::BadLines;
use super::documents::Documents;
use super::lines::Lines;
use super::{Extract, strip};

/// `&amp;` comes last, or what it leaves would be read again.
const ESCAPES: [(&str, &str); 4] = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&amp;", "&")];

pub struct Wiki {
    pub lines: Lines,
    pub articles: Articles,
}

impl Extract for Wiki {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        self.lines.for_each(bad, |line| self.articles.extract(line, documents))
    }

    fn bytes_read(&self) -> u64 {
        self.lines.input.bytes.stored_bytes()
    }
}

#[derive(Default)]
pub struct Articles {
    is_inside: bool,
    /// The title, until the article's first line is seen.
    title: Option<String>,
}

impl Articles {
    /// Appends what the line adds to its article. Blank lines end no article.
    fn extract(&mut self, line: &str, documents: &mut Documents) -> Result<()> {
        let line = strip(line);
        if line.starts_with("<doc id=") || line == "</doc>" {
            self.is_inside = line != "</doc>";
            let title = line.split_once(" title=\"").and_then(|(_, rest)| rest.rsplit_once('"'));
            self.title = title.map(|(title, _)| unescape(title));
            documents.end();
        } else {
            ensure!(
                self.is_inside,
                "the text is outside any <doc>; if this is not WikiExtractor's output, add --input_format text"
            );
            let line = unescape(line);
            if self.title.take().is_none_or(|title| title != line) {
                let joint = if documents.is_open() { "\n" } else { "" };
                documents.text.extend([joint, &line]);
            }
        }
        Ok(())
    }
}

fn unescape(text: &str) -> String {
    let escapes = if text.contains('&') { &ESCAPES[..] } else { &[] };
    escapes.iter().fold(text.to_owned(), |text, (escape, plain)| text.replace(escape, plain))
}
