//! WikiExtractor's output: each article lies between `<doc id=…>` and `</doc>`, title first.

use anyhow::{Result, ensure};

use super::documents::Documents;
use super::strip;

/// `&amp;` comes last, or what it leaves would be read again.
const ESCAPES: [(&str, &str); 4] = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&amp;", "&")];

#[derive(Default)]
pub struct Articles {
    is_inside: bool,
    /// The title, until the article's first line is seen.
    title: Option<String>,
}

impl Articles {
    /// Appends what the line adds to its article. Blank lines end no article.
    pub fn extract(&mut self, line: &str, documents: &mut Documents) -> Result<()> {
        let line = strip(line.trim_start_matches('\u{feff}'));
        if line.starts_with("<doc id=") || line == "</doc>" {
            self.is_inside = line != "</doc>";
            let title = line.split_once(" title=\"").and_then(|(_, rest)| rest.rsplit_once('"'));
            self.title = title.map(|(title, _)| unescape(title));
            documents.end();
        } else if !line.is_empty() {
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
