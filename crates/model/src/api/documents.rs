//! Finds the documents that are packed into a record, so that they do not attend to one another.

use anyhow::Result;
use coord_job::{SpecialIds, TokenLayout};

use super::{DOCUMENTS_KEY, Example, Settings};

#[derive(Clone, Copy)]
pub struct Documents {
    specials: SpecialIds,
    /// RoBERTa's records hold one start token for all their documents. A model that reads each alone
    /// needs its own in each: without it, the loss of ModernBERT-base is a fifth higher.
    adds_starts: bool,
}

impl Documents {
    /// `None` if the model reads a record as one text, or if the shards pack no documents.
    pub(crate) fn new(settings: &Settings<'_>) -> Result<Option<Self>> {
        let separates = settings.flag(DOCUMENTS_KEY, false)?;
        let format =
            settings.tokens()?.filter(|format| separates && format.layout != TokenLayout::Pairs);
        Ok(format.map(|it| Self {
            specials: it.specials,
            adds_starts: it.layout == TokenLayout::Sentences,
        }))
    }

    /// The most start tokens that a record of this length gains. Only documents that average
    /// under seven tokens run out of them.
    pub(crate) fn added_tokens(self, length: usize) -> usize {
        if self.adds_starts { length.div_ceil(8) } else { 0 }
    }

    /// A document ends with its end token, or in some token files where the next one's start token
    /// stands. Masking leaves those alone, and makes none.
    pub(crate) fn separate(self, example: &mut Example) {
        let SpecialIds { start, end, .. } = self.specials;
        let ids = &example.tokens.ids;
        let starts_one = |id| id == start && id != end && !self.adds_starts;
        for next in (1..ids.len()).filter(|&next| ids[next - 1] == end || starts_one(ids[next])) {
            // Where one token plays both parts, the second of two in a row starts a document.
            let is_start = start == end && example.documents.last() == Some(&(next - 1));
            if !is_start {
                example.documents.push(next);
            }
        }
        self.add_starts(example);
    }

    fn add_starts(self, example: &mut Example) {
        let Example { tokens, documents, predictions, .. } = example;
        let count = documents.len().min(self.added_tokens(tokens.len()));
        for prediction in predictions {
            prediction.token +=
                documents[..count].partition_point(|&first| first <= prediction.token);
        }
        for (index, first) in documents.iter_mut().enumerate() {
            *first += index.min(count);
            if index < count {
                tokens.ids.insert(*first, self.specials.start);
                tokens.segments.insert(*first, 0);
                // It shares the end token's, so the others keep theirs and none leaves a table.
                tokens.positions.insert(*first, tokens.positions[*first - 1]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a prediction at each token but the special ones, which are 0 and 1.
    fn separated(start: u32, adds_starts: bool, ids: &[u32]) -> Example {
        let mut example = Example::default();
        example.tokens.extend(ids, 0);
        (0..ids.len()).filter(|&at| ids[at] > 1).for_each(|at| example.predict(at, ids[at]));
        let specials = SpecialIds { start, end: 0, pad: None, unknown: None, mask: None };
        Documents { specials, adds_starts }.separate(&mut example);
        example
    }

    #[test]
    fn a_document_keeps_its_own_start_and_end_tokens() {
        assert_eq!(separated(1, false, &[0, 1, 5, 0, 1, 6, 0]).documents, [1, 4]);
        assert_eq!(separated(1, false, &[1, 5, 1, 6, 7, 1]).documents, [2, 5]);
        assert_eq!(separated(0, false, &[5, 0, 6, 7, 0, 8]).documents, [2, 5]);
        assert_eq!(separated(0, false, &[5, 0, 0, 6, 0, 0, 7]).documents, [2, 5]);
    }

    #[test]
    fn later_documents_gain_a_start_token_while_there_is_room() {
        let example = separated(1, true, &[1, 5, 0, 6, 7, 0, 8, 0, 9, 0]);
        assert_eq!(example.tokens.ids, [1, 5, 0, 1, 6, 7, 0, 1, 8, 0, 9, 0]);
        assert_eq!(example.tokens.positions, [0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 9]);
        assert_eq!(example.documents, [3, 7, 10]);
        let predicted: Vec<_> = example.predictions.iter().map(|it| it.token).collect();
        assert_eq!(predicted, [1, 4, 5, 8, 10]);
    }
}
