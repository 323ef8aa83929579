//! The mean loss of the predictions, plus that of the next-sentence labels if there are any, as
//! Google's script defines them.

use std::ops::Range;

use super::RowSet;
use crate::Loss;
use crate::api::Example;

const PREDICTION_WEIGHT: usize = 0;
const PAIRS: usize = 1;

/// Weights are counted in whole fractions of this size, so that their sum does not depend on how
/// the batch is split.
const WEIGHT_UNIT: f64 = 1.0 / (1 << 24) as f64;

/// Keeps a batch with no predictions from dividing by zero.
const WEIGHT_FLOOR: f64 = 1e-5;

pub(super) fn count(counts: &mut [u64], example: &Example) {
    // For these numbers it equals `round`, which would be a call.
    let units = |weight: f32| (f64::from(weight) / WEIGHT_UNIT + 0.5) as i64 as u64;
    counts[PREDICTION_WEIGHT] += example.predictions.iter().map(|it| units(it.weight)).sum::<u64>();
    counts[PAIRS] += u64::from(example.next_sentence.is_some());
}

/// A head's place in the totals: its summed loss, then the weight of its right guesses.
pub(super) fn totals_of(rows: RowSet) -> Range<usize> {
    if rows == RowSet::Firsts { 2..4 } else { 0..2 }
}

fn weight_of(rows: RowSet, counts: &[u64]) -> f64 {
    match rows {
        RowSet::Firsts => counts[PAIRS] as f64,
        _ => counts[PREDICTION_WEIGHT] as f64 * WEIGHT_UNIT,
    }
}

/// What turns a head's sum into a mean.
pub(super) fn scale_of(rows: RowSet, counts: &[u64]) -> f64 {
    let weight = weight_of(rows, counts);
    1.0 / if rows == RowSet::Firsts { weight.max(1.0) } else { weight + WEIGHT_FLOOR }
}

pub(crate) struct Scores {
    /// Of the predictions' loss and accuracy.
    pub names: [&'static str; 2],
    pub has_next_sentence_head: bool,
}

impl Scores {
    fn heads(&self, counts: &[u64]) -> impl Iterator<Item = (RowSet, [&'static str; 2])> + use<> {
        let pairs = (RowSet::Firsts, ["next_sentence_loss", "next_sentence_accuracy"]);
        let has_pairs = self.has_next_sentence_head && counts[PAIRS] > 0;
        [(RowSet::Predictions, self.names)].into_iter().chain(has_pairs.then_some(pairs))
    }
}

impl Loss for Scores {
    fn count_len(&self) -> usize {
        2
    }

    fn total_len(&self) -> usize {
        totals_of(RowSet::Firsts).end
    }

    fn parts(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)> {
        let mean = |rows| totals[totals_of(rows).start] * scale_of(rows, counts);
        self.heads(counts).map(|(rows, [name, _])| (name, mean(rows))).collect()
    }

    fn scores(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)> {
        let scores = |(rows, names): (RowSet, [&'static str; 2])| {
            let weight = weight_of(rows, counts);
            let mean = move |total: &f64| if weight > 0.0 { total / weight } else { 0.0 };
            names.into_iter().zip(totals[totals_of(rows)].iter().map(mean))
        };
        self.heads(counts).flat_map(scores).collect()
    }
}
