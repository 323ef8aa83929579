//! Marks the tokens that continue a word, for whole-word masking.

use std::ops::Range;

use anyhow::Result;
use unicode_normalization::char::is_combining_mark;

use crate::tokenizer::vocabulary::CONTINUATION;
use crate::{Tokenizer, chinese};

/// Set in a token's id until it is written to a record.
pub const CONTINUES: u32 = 1 << 31;

/// The marked ids of a text.
pub fn encode_words(text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let (words, mut counts, mut ids) = (ChineseWords::find(text), Vec::new(), Vec::new());
    let mut cuts: Vec<_> = words.cuts().collect();
    cuts.sort();
    tokenizer.encoder().push(text, &cuts, &mut counts, &mut ids)?;
    words.mark(&mut ids, |place| counts[cuts.partition_point(|&cut| cut < place)]);
    mark_pieces(&mut ids, tokenizer);
    Ok(ids)
}

/// Marks what the spelling of the tokens shows.
pub fn mark_pieces(ids: &mut [u32], tokenizer: &Tokenizer) {
    let index = |id: u32| (id & !CONTINUES) as usize;
    if tokenizer.is_word_piece() {
        let continues = |id: &&mut u32| tokenizer.tokens()[index(**id)].starts_with(CONTINUATION);
        return ids.iter_mut().filter(continues).for_each(|id| *id |= CONTINUES);
    }
    let texts = tokenizer.texts();
    let bytes: Vec<u8> = ids.iter().flat_map(|&id| &texts[index(id)]).copied().collect();
    let is_inner = |byte: &u8| (0x80..0xc0).contains(byte);
    let is_letter_at = |place: usize| {
        let first = bytes[place..bytes.len().min(place + 4)].utf8_chunks().next();
        first.and_then(|it| it.valid().chars().next()).is_some_and(is_letter_of_spaced_script)
    };
    let mut start = 0;
    for id in ids {
        let before = bytes[..start].iter().rposition(|byte| !is_inner(byte));
        if bytes.get(start).is_some_and(is_inner)
            || is_letter_at(start) && before.is_some_and(is_letter_at)
        {
            *id |= CONTINUES;
        }
        start += texts[index(*id)].len();
    }
}

fn is_letter_of_spaced_script(c: char) -> bool {
    // Thai, Lao, Tibetan, Burmese, Khmer and kana.
    let is_unspaced = matches!(c as u32, 0xe00..=0x109f | 0x1780..=0x17ff | 0x3000..=0x30ff);
    (c.is_alphanumeric() || is_combining_mark(c)) && !is_unspaced && !chinese::is_han(c)
}

/// The Chinese words of a text, which the spelling of its tokens does not show.
#[derive(Default)]
pub struct ChineseWords {
    /// Each run of characters with the space before it, and how many words follow its first.
    runs: Vec<(Range<usize>, usize)>,
    later_words: Vec<usize>,
}

impl ChineseWords {
    pub fn find(text: &str) -> Self {
        let (mut words, is_segmented) = (Self::default(), chinese::is_segmented(text));
        for run in chinese::runs(text) {
            let before = words.later_words.len();
            if !is_segmented {
                words.later_words.extend(chinese::later_words(text, run.clone()));
            }
            let start = run.start - usize::from(text[..run.start].ends_with(' '));
            words.runs.push((start..run.end, words.later_words.len() - before));
        }
        words
    }

    /// The places whose tokens [`mark`](Self::mark) asks for.
    pub fn cuts(&self) -> impl Iterator<Item = usize> {
        let borders = self.runs.iter().flat_map(|(run, _)| [run.start, run.end]);
        borders.chain(self.later_words.iter().flat_map(|&start| [start, start + 1]))
    }

    /// `index_at` gives the first token that does not start before a place.
    pub fn mark(&self, ids: &mut [u32], index_at: impl Fn(usize) -> usize) {
        let mut later_words = self.later_words.iter();
        for (run, count) in &self.runs {
            let tokens = &mut ids[index_at(run.start)..index_at(run.end)];
            tokens.iter_mut().skip(1).for_each(|id| *id |= CONTINUES);
            for &start in later_words.by_ref().take(*count) {
                // A token that reaches across the border of two words makes them one.
                if index_at(start) < index_at(start + 1) {
                    ids[index_at(start)] &= !CONTINUES;
                }
            }
        }
    }
}
