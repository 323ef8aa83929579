//! What decides the records, besides the text and the tokenizer.

use anyhow::{Result, ensure};
use coord_job::{MaskingSettings, SpecialIds, TokenFormat, TokenLayout};
use serde::Serialize;

use crate::Tokenizer;

pub const MAX_SEQ_LENGTH: usize = 32_768;
const MAX_DUPE_FACTOR: usize = 10_000;

/// The flags of Google's `create_pretraining_data.py`, and the layout.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Settings {
    /// That of token shards. Without one, records are BERT's: masked and padded pairs.
    pub layout: Option<TokenLayout>,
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
            layout: None,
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
        ensure!(
            self.has_pairs() || self.dupe_factor == 1,
            "--dupe_factor would only store the same text again, since this layout has neither masks nor pairs; leave it out"
        );
        ensure!(
            self.is_masked() || !self.do_whole_word_mask,
            "--do_whole_word_mask has no meaning for packed sequences, which are never masked; leave it out"
        );
        Ok(())
    }

    /// How token shards made with these settings are described to a task.
    pub fn token_format(&self, tokenizer: &Tokenizer) -> Option<TokenFormat> {
        let specials =
            if self.is_masked() { tokenizer.specials() } else { tokenizer.causal_specials() };
        self.token_format_with(tokenizer.size(), specials)
    }

    /// Likewise, where no tokenizer is at hand.
    pub fn token_format_with(
        &self,
        vocab_size: usize,
        specials: SpecialIds,
    ) -> Option<TokenFormat> {
        Some(TokenFormat {
            layout: self.layout?,
            max_seq_length: self.max_seq_length,
            vocab_size,
            specials,
            masking: self.is_masked().then_some(MaskingSettings {
                probability: self.masked_lm_prob,
                max_predictions: self.max_predictions_per_seq,
                whole_word: self.do_whole_word_mask,
            }),
        })
    }

    /// The number of predictions that never cuts short the masking of a full record.
    pub fn ample_predictions(&self) -> usize {
        // Less a hair, so that a product such as 100 × 0.15 is not rounded up for its last bit.
        ((self.max_seq_length as f64 * self.masked_lm_prob - 1e-9).ceil() as usize).max(1)
    }

    pub(crate) fn has_pairs(&self) -> bool {
        matches!(self.layout, None | Some(TokenLayout::Pairs))
    }

    /// Whether records are masked, here or in training.
    pub fn is_masked(&self) -> bool {
        self.layout != Some(TokenLayout::Packed)
    }

    pub(crate) fn predictions(&self, length: usize) -> usize {
        let wanted = (length as f64 * self.masked_lm_prob).round_ties_even() as usize;
        wanted.clamp(1, self.max_predictions_per_seq)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_quota_rounds_half_to_even() {
        let settings = super::Settings::default();
        assert_eq!([2, 30, 70, 110, 500].map(|n| settings.predictions(n)), [1, 4, 10, 16, 20]);
    }
}
