//! The cases that each depth runs, and the limits that they all keep to.

use coord_job::Precision;

use crate::case::{Case, Depth, TOKENS};
use crate::{Limits, ops};

/// Both sides sum thousands of terms in `f32`, and tensor cores round their sums towards zero.
pub const PRODUCTION_TOLERANCE: f64 = 3e-4;

const QUICK_LIMITS: Limits = Limits {
    rows: 70,
    width: 192,
    sequences: 3,
    sequence_length: 67,
    heads: 2,
    head_size: 64,
    position_bias: true,
    classified_rows: 7,
    classes: 37,
};

const FULL_LIMITS: Limits = Limits {
    rows: 9000,
    width: 1100,
    sequences: 5,
    sequence_length: 261,
    heads: 3,
    head_size: 128,
    position_bias: true,
    classified_rows: 270,
    classes: 4100,
};

const PRODUCTION_LIMITS: Limits = Limits {
    rows: TOKENS,
    width: 4096,
    sequences: 64,
    sequence_length: 1024,
    heads: 16,
    head_size: 64,
    position_bias: true,
    classified_rows: 2500,
    classes: 50_257,
};

pub fn at(depth: Depth, precision: Precision) -> (Limits, Vec<Case>) {
    let cases = |depth| ops::cases(depth, precision).into_iter();
    match depth {
        Depth::Quick => (QUICK_LIMITS, cases(depth).collect()),
        Depth::Full => (FULL_LIMITS, cases(Depth::Quick).chain(cases(depth)).collect()),
        Depth::Production => {
            let loosen = |case| Case { tolerance: PRODUCTION_TOLERANCE, ..case };
            (PRODUCTION_LIMITS, cases(depth).map(loosen).collect())
        }
    }
}
