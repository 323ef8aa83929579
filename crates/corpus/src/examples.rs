//! Masks a pair of segments, and encodes it with BERT's features.

use std::ops::Range;

use anyhow::{Result, ensure};
use coord_records::example::Builder;
use rayon::prelude::*;

use crate::Tokenizer;
use crate::pairs::Pair;
use crate::random::Random;

const MAX_SEQ_LENGTH: usize = 32_768;
const MAX_DUPE_FACTOR: usize = 10_000;

/// The flags of Google's `create_pretraining_data.py`.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub max_seq_length: usize,
    pub max_predictions_per_seq: usize,
    pub masked_lm_prob: f64,
    pub short_seq_prob: f64,
    pub do_whole_word_mask: bool,
    pub dupe_factor: usize,
    pub random_seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_seq_length: 128,
            max_predictions_per_seq: 20,
            masked_lm_prob: 0.15,
            short_seq_prob: 0.1,
            do_whole_word_mask: false,
            dupe_factor: 10,
            random_seed: 12345,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        for (flag, value, low, high) in [
            ("max_seq_length", self.max_seq_length, 5, MAX_SEQ_LENGTH),
            ("max_predictions_per_seq", self.max_predictions_per_seq, 1, MAX_SEQ_LENGTH),
            ("dupe_factor", self.dupe_factor, 1, MAX_DUPE_FACTOR),
        ] {
            ensure!((low..=high).contains(&value), "--{flag} is {value}; give {low} to {high}");
        }
        for (flag, value) in
            [("masked_lm_prob", self.masked_lm_prob), ("short_seq_prob", self.short_seq_prob)]
        {
            ensure!((0.0..=1.0).contains(&value), "--{flag} is {value}; give 0 to 1");
        }
        Ok(())
    }

    fn predictions(&self, length: usize) -> usize {
        let wanted = (length as f64 * self.masked_lm_prob).round_ties_even() as usize;
        wanted.clamp(1, self.max_predictions_per_seq)
    }
}

/// One record before padding.
pub(crate) struct Example {
    tokens: Vec<u32>,
    /// Where the second segment starts in `tokens`.
    second_start: usize,
    /// Masked positions in ascending order, each with its original token.
    predictions: Vec<(u32, u32)>,
    second_is_random: bool,
}

impl Example {
    pub fn new(
        pair: Pair<'_>,
        vocabulary: &Tokenizer,
        settings: &Settings,
        random: &mut impl Random,
    ) -> Self {
        let separator = [vocabulary.specials().end];
        let tokens =
            [&[vocabulary.specials().start], pair.first, &separator, pair.second, &separator];
        let mut example = Self {
            tokens: tokens.concat(),
            second_start: pair.first.len() + 2,
            predictions: Vec::new(),
            second_is_random: pair.second_is_random,
        };
        example.mask(vocabulary, settings, random);
        example
    }

    fn mask(&mut self, vocabulary: &Tokenizer, settings: &Settings, random: &mut impl Random) {
        let quota = settings.predictions(self.tokens.len());
        let separator = self.second_start - 1;
        let mut candidates = self.candidates(vocabulary, settings.do_whole_word_mask);
        random.shuffle(&mut candidates);
        self.predictions.reserve_exact(quota);
        for candidate in candidates {
            let left = quota - self.predictions.len();
            if left == 0 {
                break;
            }
            if candidate.len() - usize::from(candidate.contains(&separator)) > left {
                continue;
            }
            for position in candidate.filter(|&position| position != separator) {
                let original = self.tokens[position];
                self.tokens[position] = disguise(original, vocabulary, random);
                self.predictions.push((position as u32, original));
            }
        }
        self.predictions.sort_unstable();
    }

    /// The runs of positions that are masked together. As in Google's script, a word may reach
    /// across the first `[SEP]`, which is then no part of it.
    fn candidates(&self, vocabulary: &Tokenizer, whole_words: bool) -> Vec<Range<usize>> {
        let mut candidates: Vec<Range<usize>> = Vec::with_capacity(self.tokens.len());
        for position in (1..self.second_start - 1).chain(self.second_start..self.tokens.len() - 1) {
            match candidates.last_mut() {
                Some(word)
                    if whole_words
                        && vocabulary
                            .continues_a_word(self.tokens[position - 1], self.tokens[position]) =>
                {
                    word.end = position + 1;
                }
                _ => candidates.push(position..position + 1),
            }
        }
        candidates
    }

    fn encode(&self, settings: &Settings, builder: &mut Builder) -> Vec<u8> {
        let (length, slots) = (settings.max_seq_length, settings.max_predictions_per_seq);
        let ids = self.tokens.iter().map(|&id| i64::from(id));
        let segments = (0..self.tokens.len()).map(|place| i64::from(place >= self.second_start));
        let masked = self.predictions.iter();
        builder
            .int64s("input_ids", &padded(ids, length))
            .int64s("input_mask", &padded(self.tokens.iter().map(|_| 1), length))
            .int64s("segment_ids", &padded(segments, length))
            .int64s("masked_lm_positions", &padded(masked.clone().map(|m| m.0.into()), slots))
            .int64s("masked_lm_ids", &padded(masked.clone().map(|m| m.1.into()), slots))
            .floats("masked_lm_weights", &padded(masked.map(|_| 1.0), slots))
            .int64s("next_sentence_labels", &[self.second_is_random.into()])
            .finish()
    }
}

fn disguise(token: u32, vocabulary: &Tokenizer, random: &mut impl Random) -> u32 {
    if random.unit() < 0.8 {
        vocabulary.specials().mask.unwrap_or(token)
    } else if random.unit() < 0.5 {
        token
    } else {
        vocabulary.vocabulary().distinct[random.below(vocabulary.vocabulary().distinct.len())]
    }
}

fn padded<T: Clone + Default>(values: impl Iterator<Item = T>, length: usize) -> Vec<T> {
    let mut padded = Vec::with_capacity(length);
    padded.extend(values);
    padded.resize(length, T::default());
    padded
}

/// Encodes on all cores, and gives `write` the payloads in order, some megabytes at a time.
pub(crate) fn encode_all(
    examples: &[Example],
    settings: &Settings,
    write: &mut impl FnMut(&[Vec<u8>]) -> Result<()>,
) -> Result<()> {
    let batch = (2 << 20) / (settings.max_seq_length + settings.max_predictions_per_seq);
    examples.chunks(batch).try_for_each(|examples| {
        let encode = |builder: &mut Builder, example: &Example| example.encode(settings, builder);
        write(&examples.par_iter().map_init(Builder::new, encode).collect::<Vec<_>>())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Keyed;

    #[test]
    fn the_quota_rounds_half_to_even() {
        let settings = Settings::default();
        assert_eq!([2, 30, 70, 110, 500].map(|n| settings.predictions(n)), [1, 4, 10, 16, 20]);
    }

    #[test]
    fn whole_words_are_masked_together_even_across_the_separator() {
        let tokens = "[UNK] [CLS] [SEP] [MASK] a ##b".split(' ').map(String::from).collect();
        let vocabulary = Tokenizer::from_tokens(tokens, true).unwrap();
        let settings =
            Settings { do_whole_word_mask: true, masked_lm_prob: 0.25, ..Settings::default() };
        let mut seen = std::collections::BTreeSet::new();
        for key in 0..100 {
            // Three of these 12 tokens are wanted, so the last word, of four, never fits.
            let pair =
                Pair { first: &[5, 4, 5, 4], second: &[5, 4, 5, 5, 5], second_is_random: true };
            let example = Example::new(pair, &vocabulary, &settings, &mut Keyed::new(key));
            seen.insert(example.predictions.iter().map(|masked| masked.0).collect::<Vec<_>>());
        }
        assert_eq!(Vec::from_iter(seen), [[1, 2, 3], [1, 4, 6]]);
    }
}
