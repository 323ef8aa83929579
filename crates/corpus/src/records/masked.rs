//! Masks a pair of segments, and encodes it with BERT's features.

use coord_records::Batch;
use coord_records::example::Builder;

use super::pairs::Pair;
use crate::random::Random;
use crate::whole_words::CONTINUES;
use crate::{Settings, Tokenizer};

/// A masked position, and the token that is shown there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(2))]
pub struct Mask {
    position: u16,
    shown: u32,
}

/// Shows the token that is there, which choosing then need not fetch.
const UNCHANGED: u32 = u32::MAX;

/// Positions from the first up to the second, which are masked together.
type Candidate = [u16; 2];

/// Keeps one thread's buffers from record to record.
pub struct Masker<'a> {
    tokenizer: &'a Tokenizer,
    settings: &'a Settings,
    candidates: Vec<Candidate>,
    places: Vec<u16>,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    originals: Vec<u32>,
    weights: Vec<f32>,
    builder: Builder,
}

impl<'a> Masker<'a> {
    pub fn new(tokenizer: &'a Tokenizer, settings: &'a Settings) -> Self {
        Self {
            tokenizer,
            settings,
            candidates: Vec::new(),
            places: Vec::new(),
            tokens: Vec::new(),
            positions: Vec::new(),
            originals: Vec::new(),
            weights: Vec::new(),
            builder: Builder::new(),
        }
    }

    /// Appends the pair's masks, in no order. The order of the random draws is Google's.
    pub fn choose<R: Random>(&mut self, pair: Pair<'_>, random: &mut R, masks: &mut Vec<Mask>) {
        if self.settings.do_whole_word_mask {
            return self.choose_words(pair, random, masks);
        }
        let first = pair.first.len() as u16;
        let both = pair.first.len() + pair.second.len();
        self.places.clear();
        self.places.extend((1..both as u16 + 1).map(|at| at + u16::from(at > first)));
        random.begin_shuffle(&mut self.places);
        for turn in 0..self.settings.predictions(both + 3).min(both) {
            let position = random.draw(&mut self.places, turn);
            masks.push(Mask { position, shown: self.replacement(random) });
        }
    }

    fn choose_words<R: Random>(&mut self, pair: Pair<'_>, random: &mut R, masks: &mut Vec<Mask>) {
        pair.spell(self.tokenizer.specials(), &mut self.tokens);
        let separator = pair.first.len() as u16 + 1;
        self.list_words(separator);
        let mut left = self.settings.predictions(self.tokens.len());
        random.begin_shuffle(&mut self.candidates);
        for turn in 0..self.candidates.len() {
            let [start, end] = random.draw(&mut self.candidates, turn);
            let size = usize::from(end - start) - usize::from((start..end).contains(&separator));
            if size > left {
                continue;
            }
            for position in (start..end).filter(|&position| position != separator) {
                masks.push(Mask { position, shown: self.replacement(random) });
            }
            left -= size;
            if left == 0 {
                break;
            }
        }
    }

    /// As in Google's script, a word may reach across the first `[SEP]`, which is no part of it.
    fn list_words(&mut self, separator: u16) {
        let Self { tokens, candidates, .. } = self;
        let segments = [1..separator, separator + 1..tokens.len() as u16 - 1];
        candidates.clear();
        for position in segments.into_iter().flatten() {
            let continues = tokens[usize::from(position)] & CONTINUES != 0;
            match candidates.last_mut() {
                Some(word) if continues => word[1] = position + 1,
                _ => candidates.push([position, position + 1]),
            }
        }
    }

    fn replacement(&self, random: &mut impl Random) -> u32 {
        if random.unit() < 0.8 {
            self.tokenizer.specials().mask.expect("a source without a mask token is refused")
        } else if random.coin() {
            UNCHANGED
        } else {
            let vocabulary = self.tokenizer.vocabulary();
            let place = random.below(vocabulary.distinct.len());
            // Without repeated tokens, the table need not be fetched.
            let has_repeats = vocabulary.distinct.len() < vocabulary.tokens().len();
            if has_repeats { vocabulary.distinct[place] } else { place as u32 }
        }
    }

    pub fn encode(&mut self, pair: Pair<'_>, masks: &[Mask], batch: &mut Batch) {
        let Self { tokens, positions, originals, weights, .. } = self;
        let length = self.settings.max_seq_length;
        let slots = self.settings.max_predictions_per_seq;
        pair.spell(self.tokenizer.specials(), tokens);
        if self.settings.do_whole_word_mask {
            tokens.iter_mut().for_each(|id| *id &= !CONTINUES);
        }
        originals.clear();
        originals.extend(masks.iter().map(|mask| u32::from(mask.position)));
        sort_distinct(originals, positions);
        originals.clear();
        originals.extend(positions.iter().map(|&position| tokens[position as usize]));
        for &Mask { position, shown } in masks {
            let token = &mut tokens[usize::from(position)];
            *token = std::hint::select_unpredictable(shown == UNCHANGED, *token, shown);
        }
        weights.clear();
        weights.resize(masks.len(), 1.0);
        weights.resize(slots, 0.0);
        self.builder
            .ids("input_ids", tokens, length)
            .flags("input_mask", 0..tokens.len(), length)
            .flags("segment_ids", pair.first.len() + 2..tokens.len(), length)
            .ids("masked_lm_positions", positions, slots)
            .ids("masked_lm_ids", originals, slots)
            .floats("masked_lm_weights", weights)
            .ids("next_sentence_labels", &[pair.second_is_random.into()], 1)
            .finish_into(batch);
    }
}

/// A short list is sorted by counting, which has no branches to mispredict.
fn sort_distinct(values: &[u32], sorted: &mut Vec<u32>) {
    values.clone_into(sorted);
    if values.len() > 128 {
        return sorted.sort_unstable();
    }
    for &value in values {
        sorted[values.iter().map(|&other| u32::from(other < value)).sum::<u32>() as usize] = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Keyed;

    #[test]
    fn whole_words_are_masked_together_even_across_the_separator() {
        let tokens =
            "[UNK] [CLS] [SEP] [MASK] a ##b".split(' ').map(String::from).collect::<Vec<_>>();
        let tokenizer = Tokenizer::from_tokens(&tokens, true).unwrap();
        let settings =
            Settings { do_whole_word_mask: true, masked_lm_prob: 0.25, ..Settings::default() };
        let mut seen = std::collections::BTreeSet::new();
        for key in 0..100 {
            // Three of these 12 tokens are wanted, so the last word, of four, never fits.
            let b = 5 | CONTINUES;
            let pair =
                Pair { first: &[b, 4, b, 4], second: &[b, 4, b, b, b], second_is_random: true };
            let mut masks = Vec::new();
            Masker::new(&tokenizer, &settings).choose(pair, &mut Keyed::new(key), &mut masks);
            masks.sort();
            seen.insert(masks.iter().map(|mask| mask.position).collect::<Vec<_>>());
        }
        assert_eq!(Vec::from_iter(seen), [[1, 2, 3], [1, 4, 6]]);
    }
}
