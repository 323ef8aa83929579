//! A chunk of text as tokenized sentences.

use crate::Tokenizer;
use crate::text::strip;

/// The tokens of some lines, and where each line ends among them; `None` is a blank line.
#[derive(Default)]
pub struct Sentences {
    tokens: Vec<u32>,
    ends: Vec<Option<u32>>,
}

impl Sentences {
    /// Lines without tokens vanish. A byte-level tokenizer keeps indentation and line breaks.
    pub fn of(text: &str, tokenizer: &Tokenizer) -> Self {
        let (mut encoder, line_break) = (tokenizer.encoder(), tokenizer.line_break());
        let mut lines = Self { tokens: Vec::with_capacity(text.len() / 3), ends: Vec::new() };
        for line in text.lines() {
            if strip(line).is_empty() {
                // One blank line ends a document as well as many.
                lines.ends.extend((lines.ends.last() != Some(&None)).then_some(None));
                continue;
            }
            let start = lines.tokens.len();
            encoder.push(line.trim_end(), &mut lines.tokens);
            lines.tokens.extend(line_break);
            if lines.tokens.len() > start {
                lines.ends.push(Some(lines.tokens.len() as u32));
            }
        }
        lines
    }

    /// Each sentence's tokens, or `None` where a document ends, which may be an empty one.
    pub fn iter(&self) -> impl Iterator<Item = Option<&[u32]>> {
        let mut start = 0;
        self.ends.iter().map(move |&end| {
            let end = end? as usize;
            Some(&self.tokens[std::mem::replace(&mut start, end)..end])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_without_tokens_is_not_a_blank_line() {
        let tokens = "[UNK] [CLS] [SEP] [MASK] a".split(' ').map(String::from).collect();
        let tokenizer = Tokenizer::from_tokens(tokens, true).unwrap();
        let lines = Sentences::of("a\n\u{200b}\na\n \u{1c}\u{3000}\na\n", &tokenizer);
        assert_eq!(lines.ends, [Some(1), Some(2), None, Some(3)]);
    }
}
