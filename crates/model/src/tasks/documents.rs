//! Finds the documents that are packed into a record, so that they do not attend to one another.

use anyhow::Result;
use coord_job::{SpecialIds, TokenLayout};

use crate::api::{DOCUMENTS_KEY, Example, Settings};

#[derive(Clone, Copy)]
pub struct Documents(SpecialIds);

impl Documents {
    /// `None` if the model reads a record as one text, or if the shards pack no documents.
    pub fn new(settings: &Settings<'_>) -> Result<Option<Self>> {
        let separates = settings.flag(DOCUMENTS_KEY, false)?;
        let format =
            settings.tokens()?.filter(|format| separates && format.layout != TokenLayout::Pairs);
        Ok(format.map(|format| Self(format.specials)))
    }

    /// A document ends with its end token. Masking leaves those alone, and makes none.
    pub fn separate(self, example: &mut Example) {
        let Self(SpecialIds { start, end, .. }) = self;
        let ids = &example.tokens.ids;
        for next in (1..ids.len()).filter(|&next| ids[next - 1] == end) {
            // Where one token plays both parts, the second of two in a row starts a document.
            let is_start = start == end && example.documents.last() == Some(&(next - 1));
            if !is_start {
                example.documents.push(next);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn documents(start: u32, ids: &[u32]) -> Vec<usize> {
        let mut example = Example::default();
        example.tokens.extend(ids, 0);
        let specials = SpecialIds { start, end: 0, pad: None, unknown: None, mask: None };
        Documents(specials).separate(&mut example);
        example.documents
    }

    #[test]
    fn a_document_keeps_its_own_start_and_end_tokens() {
        assert_eq!(documents(1, &[0, 1, 5, 0, 1, 6, 0]), [1, 4]);
        assert_eq!(documents(0, &[5, 0, 6, 7, 0, 8]), [2, 5]);
        assert_eq!(documents(0, &[5, 0, 0, 6, 0, 0, 7]), [2, 5]);
    }
}
