//! The shapes of BERT-base, BERT-large and GPT-2: grids that fill a card several times over, and
//! the products for which cuBLASLt picks the algorithms that a job gets.

use super::cases::Data::Plain;
use super::cases::{self, Case, Classifier, Heads, Norm, Table};
use crate::Limits;
use crate::ops::Activation::{GeluErf, GeluTanh};
use crate::ops::LinearShape;
use crate::ops::Store::{Add, Overwrite};

/// No round number, as a batch's count of tokens is none.
const ROWS: usize = 4099;
const TOKENS: usize = 16_381;
/// Both sides sum thousands of terms in `f32`, and tensor cores round their sums towards zero.
pub const TOLERANCE: f64 = 3e-4;

pub const LIMITS: Limits = Limits {
    rows: TOKENS,
    width: 4096,
    sequences: 64,
    sequence_length: 1024,
    heads: 16,
    head_size: 64,
    classified_rows: 2500,
    classes: 50_257,
};

/// `count` lengths between a quarter of `longest` and all of it.
fn lengths(count: u32, longest: u32) -> Vec<u32> {
    (0..count).map(|index| longest - index * 37 % (longest * 3 / 4)).collect()
}

pub fn cases() -> Vec<Case> {
    let mut all = vec![
        cases::memory(5_000_011),
        cases::gather_rows(TOKENS, 768, 30_522, Add),
        cases::scatter_add_rows(TOKENS, 768, 30_522, Table::Gradient),
        cases::scatter_add_rows(TOKENS, 768, 2, Table::Gradient),
        cases::scatter_add_rows(2459, 768, TOKENS, Table::Real),
        cases::narrow(5_000_011),
        cases::dropout(ROWS, 768),
        Heads::new(12, 64).attend(&lengths(64, 128), Plain),
        Heads::new(16, 64).attend(&lengths(10, 512), Plain),
        Heads::new(12, 32).undropped().attend(&lengths(8, 512), Plain),
        Heads::new(12, 64).causal().attend(&lengths(4, 1024), Plain),
        Heads::new(12, 64).biased(32, 128).attend(&lengths(8, 512), Plain),
        Classifier::new(2500, 768, 30_522).classify(Plain),
        Classifier::new(700, 768, 50_257).unbiased().classify(Plain),
        cases::sum_of_squares(20_000_003, 3.0),
        cases::adam_update(5_000_011, 0.01, 1e-3),
        cases::lamb_update(5_000_011, 0.01, [0.1, 1e-3]),
    ];
    for (width, sum) in [(768, false), (1024, false), (1280, true)] {
        let norm = Norm { sum, ..Norm::new(ROWS, width) };
        all.extend([norm.forward(Plain), norm.backward()]);
    }
    for (rows, inputs, outputs, activation, store) in [
        (TOKENS, 768, 768, None, Overwrite),
        (ROWS, 768, 2304, None, Add),
        (ROWS, 768, 3072, Some(GeluErf), Add),
        (ROWS, 1024, 4096, Some(GeluTanh), Add),
        (ROWS, 3072, 768, None, Overwrite),
    ] {
        let shape = LinearShape { rows, inputs, outputs };
        all.push(cases::linear(shape, activation, Plain));
        all.push(cases::linear_backward(shape, activation, store, Plain));
    }
    all.into_iter().map(|case| Case { tolerance: TOLERANCE, ..case }).collect()
}
