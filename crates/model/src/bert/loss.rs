//! The masked-LM loss plus the next-sentence loss, as Google's script defines them.

use std::ops::Range;

use crate::Loss;

/// Each head's place in the totals: its summed loss, then the weight of its right guesses.
pub(super) const MASKED_LM_TOTALS: Range<usize> = 0..2;
pub(super) const NEXT_SENTENCE_TOTALS: Range<usize> = 2..4;

const PREDICTION_WEIGHT: usize = 0;
const RECORDS: usize = 1;

/// Weights are counted in whole fractions of this size, so that their sum does not depend on how
/// the batch is split.
const WEIGHT_UNIT: f64 = 1.0 / (1 << 24) as f64;

/// Keeps a batch with no predictions from dividing by zero.
const WEIGHT_FLOOR: f64 = 1e-5;

pub(super) fn count_record(counts: &mut [u64], weights: impl Iterator<Item = f32>) {
    counts[PREDICTION_WEIGHT] +=
        weights.map(|weight| (f64::from(weight) / WEIGHT_UNIT).round() as u64).sum::<u64>();
    counts[RECORDS] += 1;
}

/// What turns each head's sum into a mean.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub masked_lm: f64,
    pub next_sentence: f64,
}

impl Scales {
    pub fn new(counts: &[u64]) -> Self {
        Self {
            masked_lm: 1.0 / (prediction_weight(counts) + WEIGHT_FLOOR),
            next_sentence: 1.0 / counts[RECORDS] as f64,
        }
    }
}

fn prediction_weight(counts: &[u64]) -> f64 {
    counts[PREDICTION_WEIGHT] as f64 * WEIGHT_UNIT
}

pub(super) struct PretrainingLoss;

impl Loss for PretrainingLoss {
    fn count_len(&self) -> usize {
        2
    }

    fn total_len(&self) -> usize {
        NEXT_SENTENCE_TOTALS.end
    }

    fn parts(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)> {
        let scales = Scales::new(counts);
        vec![
            ("masked_lm_loss", totals[MASKED_LM_TOTALS.start] * scales.masked_lm),
            ("next_sentence_loss", totals[NEXT_SENTENCE_TOTALS.start] * scales.next_sentence),
        ]
    }

    fn scores(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)> {
        let mean = |total: f64, weight: f64| if weight > 0.0 { total / weight } else { 0.0 };
        let (words, pairs) = (&totals[MASKED_LM_TOTALS], &totals[NEXT_SENTENCE_TOTALS]);
        let (predictions, records) = (prediction_weight(counts), counts[RECORDS] as f64);
        vec![
            ("masked_lm_loss", mean(words[0], predictions)),
            ("masked_lm_accuracy", mean(words[1], predictions)),
            ("next_sentence_loss", mean(pairs[0], records)),
            ("next_sentence_accuracy", mean(pairs[1], records)),
        ]
    }
}
