//! The cases that each depth runs, and the limits that they all keep to.

use coord_job::Precision;

use crate::case::{Case, Depth, TOKENS};
use crate::ops::Activation::Silu;
use crate::ops::linear::Dense;
use crate::{Limits, ops};

/// Both sides sum thousands of terms in `f32`, and tensor cores round their sums towards zero.
pub const PRODUCTION_TOLERANCE: f64 = 3e-4;

const QUICK_LIMITS: Limits = Limits {
    rows: 70,
    width: 1032,
    sequences: 3,
    sequence_length: 67,
    heads: 2,
    head_size: 128,
    position_bias: true,
    classified_rows: 7,
    classes: 37,
};

const FULL_LIMITS: Limits = Limits {
    rows: 9000,
    width: 8200,
    sequences: 5,
    sequence_length: 261,
    heads: 4,
    head_size: 128,
    position_bias: true,
    classified_rows: 270,
    classes: 4100,
};

const PRODUCTION_LIMITS: Limits = Limits {
    rows: TOKENS,
    width: 28_672,
    sequences: 64,
    sequence_length: 5000,
    heads: 32,
    head_size: 128,
    position_bias: true,
    classified_rows: 2500,
    classes: 256_000,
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

/// Layers that no processor would multiply in time, and that are checked by their exact sums.
pub fn large_layers(depth: Depth) -> Vec<Dense> {
    if depth != Depth::Production {
        return Vec::new();
    }
    // Qwen3-0.6B, Llama 3.2 1B and Llama 3 8B: the width, and those of queries, keys and values,
    // of the gate's output, and of the logits.
    let models =
        [[1024, 4096, 3072, 151_936], [2048, 3072, 8192, 128_256], [4096, 6144, 14_336, 128_256]];
    let layers = |[width, qkv, gate, classes]: [usize; 4]| {
        [
            Dense::new(8192, width, qkv),
            Dense::new(8192, width, 2 * gate).gated(Silu),
            Dense::new(8192, gate, width),
            Dense::new(2048, width, classes),
        ]
    };
    models.into_iter().flat_map(layers).map(Dense::unbiased).collect()
}
