//! Finds added tokens in a text, as `tokenizers` does before it cuts the rest into words.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use tokenizers::AddedToken;

#[derive(Default)]
pub struct AddedTokens {
    /// `None` if there are none.
    finder: Option<AhoCorasick>,
    tokens: Vec<(u32, AddedToken)>,
}

impl AddedTokens {
    pub fn new<'a>(tokens: impl Iterator<Item = (&'a u32, &'a AddedToken)>) -> Result<Self> {
        let tokens: Vec<_> = tokens.map(|(id, token)| (*id, token.clone())).collect();
        let spellings = tokens.iter().map(|(_, token)| &token.content);
        let finder =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?;
        Ok(Self { finder: (!tokens.is_empty()).then_some(finder), tokens })
    }

    /// Visits the runs of `text[within]` in order: each added token with its id, and the text between.
    pub fn split(
        &self,
        text: &str,
        within: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Option<u32>),
    ) {
        let (mut done, offset, text) = (0, within.start, &text[within]);
        for found in self.finder.iter().flat_map(|finder| finder.find_iter(text)) {
            let (id, token) = &self.tokens[found.pattern()];
            let (mut start, mut end) = (found.start(), found.end());
            if token.lstrip {
                start = text[..start].trim_end().len().max(done);
            }
            if token.rstrip {
                end = text.len() - text[end..].trim_start().len();
            }
            if done < start {
                visit(offset + done..offset + start, None);
            }
            visit(offset + start..offset + end, Some(*id));
            done = end;
        }
        if done < text.len() {
            visit(offset + done..offset + text.len(), None);
        }
    }
}
