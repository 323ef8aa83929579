//! Masks the records of token shards as they are read. The order of the random draws is part of a
//! job, and never changes.

use std::ops::Range;

use anyhow::{Result, ensure};
use coord_job::{MaskingSettings, TokenFormat};

use crate::api::{Example, Record, Settings};
use crate::features::{IDS, WORD_STARTS};

/// For packed shards, which ask for no masking.
const DEFAULT_MASKING: MaskingSettings =
    MaskingSettings { probability: 0.15, max_predictions: usize::MAX, whole_word: false };

/// Uni-Core's flags of the same names.
#[derive(Clone, Copy, serde::Serialize)]
pub struct UniCoreRates {
    mask_prob: f64,
    leave_unmasked_prob: f64,
    random_token_prob: f64,
}

impl UniCoreRates {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        let mask_prob = settings.number_in("mask_prob", 0.15, 1e-6..1.0)?;
        let kept = settings.number("leave_unmasked_prob", 0.1)?;
        let random = settings.number("random_token_prob", 0.1)?;
        ensure!(
            kept >= 0.0 && random >= 0.0 && kept + random <= 1.0,
            "leave_unmasked_prob is {kept} and random_token_prob is {random}; make each at least \
             0, and their sum at most 1"
        );
        Ok(Self { mask_prob, leave_unmasked_prob: kept, random_token_prob: random })
    }
}

pub struct FreshMasks {
    pub whole_word: bool,
    format: TokenFormat,
    mask_id: u32,
    /// Ascending and distinct.
    specials: Vec<u32>,
    /// `None` for Google's rules.
    uni_core: Option<UniCoreRates>,
}

impl FreshMasks {
    pub fn new(format: TokenFormat, mask_id: u32, uni_core: Option<UniCoreRates>) -> Result<Self> {
        let ids = format.specials;
        let specials = [Some(ids.start), Some(ids.end), ids.pad, ids.unknown, ids.mask];
        let mut specials: Vec<u32> = specials.into_iter().flatten().collect();
        specials.sort_unstable();
        specials.dedup();
        ensure!(format.vocab_size > specials.len(), "the vocabulary holds only special tokens");
        let whole_word = format.masking.is_some_and(|masking| masking.whole_word);
        Ok(Self { whole_word, format, mask_id, specials, uni_core })
    }

    pub fn most_predictions(&self, tokens: usize) -> usize {
        self.quota(tokens, 1.0).min(tokens)
    }

    /// Returns the record's length.
    pub fn read(&self, record: &mut Record<'_>, example: &mut Example) -> Result<usize> {
        let ids = record.tokens()?;
        example.tokens.extend(&ids, 0);
        let mut words = self.words(record, &ids)?;
        let quota = self.quota(ids.len(), record.random_fraction());
        while example.predictions.len() < quota && !words.is_empty() {
            let word = words.swap_remove(record.random_below(words.len()));
            if example.predictions.len() + word.len() <= quota {
                for index in word {
                    example.predict(index, ids[index]);
                    example.tokens.ids[index] = self.shown(record, ids[index]);
                }
            }
        }
        example.predictions.sort_unstable_by_key(|prediction| prediction.token);
        Ok(ids.len())
    }

    /// How many tokens to predict. Uni-Core rounds at random, by `draw`, and may predict none.
    fn quota(&self, tokens: usize, draw: f64) -> usize {
        if let Some(rates) = self.uni_core {
            return (rates.mask_prob * tokens.saturating_sub(2) as f64 + draw) as usize;
        }
        let masking = self.format.masking.unwrap_or(DEFAULT_MASKING);
        let share = (masking.probability * tokens as f64).round_ties_even() as usize;
        share.max(1).min(masking.max_predictions)
    }

    /// The runs of tokens that are masked together.
    fn words(&self, record: &Record<'_>, ids: &[u32]) -> Result<Vec<Range<usize>>> {
        let starts = self.whole_word.then(|| record.integers(WORD_STARTS)).transpose()?;
        let found = starts.as_ref().map_or(ids.len(), Vec::len);
        ensure!(found == ids.len(), "{WORD_STARTS} has {found} values, and {IDS} {}", ids.len());
        // Uni-Core spares both ends, even of a text that was cut short of its end token.
        let margin = usize::from(self.uni_core.is_some());
        let is_text = |id| !self.specials.contains(&id) || Some(id) == self.format.specials.unknown;
        let mut words: Vec<Range<usize>> = Vec::with_capacity(ids.len());
        for index in (margin..ids.len().saturating_sub(margin)).filter(|&it| is_text(ids[it])) {
            let continues = starts.as_ref().is_some_and(|starts| starts[index] == 0);
            match words.last_mut() {
                Some(word) if continues && word.end == index => word.end += 1,
                _ => words.push(index..index + 1),
            }
        }
        Ok(words)
    }

    /// What the model reads in place of a token that it must predict.
    fn shown(&self, record: &mut Record<'_>, id: u32) -> u32 {
        let (kept, random) =
            self.uni_core.map_or((0.1, 0.1), |it| (it.leave_unmasked_prob, it.random_token_prob));
        match record.random_fraction() {
            draw if draw < kept => id,
            draw if draw < kept + random => {
                let rank = record.random_below(self.format.vocab_size - self.specials.len());
                self.specials.iter().fold(rank as u32, |id, &special| id + u32::from(special <= id))
            }
            _ => self.mask_id,
        }
    }
}
