//! The shapes and variants that each depth runs.

use super::Depth;
use super::cases::Data::{Large, Plain, Ties};
use super::cases::{self, Case, Scores};
use crate::Limits;
use crate::ops::Activation::{self, GeluErf, GeluTanh, Relu, Tanh};
use crate::ops::LinearShape;
use crate::ops::Store::{Add, Overwrite};

const ACTIVATIONS: [Option<Activation>; 5] =
    [None, Some(GeluErf), Some(GeluTanh), Some(Relu), Some(Tanh)];

const QUICK_LIMITS: Limits = Limits {
    rows: 9,
    width: 36,
    sequences: 3,
    sequence_length: 5,
    heads: 2,
    head_size: 6,
    classified_rows: 7,
    classes: 37,
};

const FULL_LIMITS: Limits = Limits {
    rows: 530,
    width: 1100,
    sequences: 5,
    sequence_length: 261,
    heads: 3,
    head_size: 128,
    classified_rows: 270,
    classes: 4100,
};

/// The cases, and limits that they all keep to.
pub fn at(depth: Depth) -> (Limits, Vec<Case>) {
    match depth {
        Depth::Quick => (QUICK_LIMITS, quick()),
        Depth::Full => {
            // The GPU backend refuses the variants.
            let variants = if cfg!(test) { variants() } else { Vec::new() };
            let groups = [quick(), by_row(), linear(), attention(), classify(), flat(), variants];
            (FULL_LIMITS, groups.into_iter().flatten().collect())
        }
    }
}

/// What GPT-2 and Uni-Core's BERT need beyond Google's BERT.
fn variants() -> Vec<Case> {
    let causal = Scores { causal: true, bias: None };
    let biased = |buckets, reach| Scores { causal: false, bias: Some((buckets, reach)) };
    vec![
        cases::attention_with(causal, &[5, 1, 3], 2, 6, false, Plain),
        cases::attention_with(causal, &[3, 131], 2, 64, true, Plain),
        cases::attention_with(causal, &[2, 261], 1, 8, true, Plain),
        cases::attention_with(biased(3, 2), &[5, 1, 3], 2, 6, false, Plain),
        cases::attention_with(biased(32, 127), &[70, 9], 2, 64, true, Plain),
        cases::attention_with(biased(32, 40), &[150], 2, 8, true, Plain),
        cases::attention_with(Scores { causal: true, ..biased(5, 9) }, &[140], 1, 8, true, Plain),
        cases::add_norm_keeping(true, [7, 19], true, false, Plain),
        cases::add_norm_keeping(true, [270, 64], true, true, Plain),
        cases::add_norm_backward_adding(true, [7, 19], false),
        cases::add_norm_backward_adding(true, [270, 64], true),
        cases::classify_with(false, shape(7, 11, 37), false, Plain),
        cases::classify_with(false, shape(9, 24, 1031), true, Plain),
    ]
}

fn shape(rows: usize, inputs: usize, outputs: usize) -> LinearShape {
    LinearShape { rows, inputs, outputs }
}

fn quick() -> Vec<Case> {
    let mut all = vec![
        cases::memory(7),
        cases::gather_rows(7, 19, 5, Overwrite),
        cases::gather_rows(7, 19, 5, Add),
        cases::scatter_add_rows(7, 19, 5),
        cases::dropout(7, 19),
        cases::linear_backward(shape(7, 11, 19), None, Add, Plain),
        cases::sum_of_squares(77, 0.5),
        cases::adam_update(77, 0.01, 1.0),
    ];
    for activation in ACTIVATIONS {
        all.push(cases::linear(shape(7, 11, 19), activation, Plain));
        all.push(cases::linear_backward(shape(7, 11, 19), activation, Overwrite, Plain));
    }
    for on in [false, true] {
        all.push(cases::add_norm(7, 19, on, false, Plain));
        all.push(cases::add_norm(7, 19, on, true, Plain));
        all.push(cases::add_norm_backward(7, 19, on));
        all.push(cases::attention(&[5, 1, 3], 2, 6, on, Plain));
        all.push(cases::classify(shape(7, 11, 37), on, Plain));
    }
    all
}

fn by_row() -> Vec<Case> {
    let mut all = vec![
        cases::wrong_length(),
        cases::scatter_add_rows(300, 33, 2),
        cases::add_norm(5, 130, false, true, Large),
        cases::add_norm(3, 20, false, false, Ties),
    ];
    for (rows, width) in [(0, 8), (1, 1), (3, 1100), (33, 64), (270, 26)] {
        all.push(cases::gather_rows(rows, width, 9, Overwrite));
        all.push(cases::gather_rows(rows, width, 9, Add));
        all.push(cases::scatter_add_rows(rows, width, 40));
        all.push(cases::dropout(rows, width));
    }
    for (rows, width) in [(0, 8), (1, 3), (3, 1100), (33, 64), (270, 26)] {
        all.push(cases::add_norm(rows, width, true, true, Plain));
        all.push(cases::add_norm_backward(rows, width, true));
    }
    all
}

fn linear() -> Vec<Case> {
    let mut all = Vec::new();
    for (shape, activation, store) in [
        (shape(0, 8, 8), Some(GeluErf), Overwrite),
        (shape(1, 1, 1), None, Overwrite),
        (shape(1, 64, 2), Some(Tanh), Add),
        (shape(48, 32, 64), None, Overwrite),
        (shape(67, 52, 131), Some(GeluErf), Add),
        (shape(530, 9, 21), Some(GeluTanh), Overwrite),
        (shape(5, 1100, 18), Some(GeluErf), Overwrite),
        (shape(13, 17, 1100), Some(Relu), Overwrite),
    ] {
        all.push(cases::linear(shape, activation, Plain));
        all.push(cases::linear_backward(shape, activation, store, Plain));
    }
    for activation in [GeluErf, GeluTanh, Tanh].map(Some) {
        all.push(cases::linear(shape(3, 5, 70), activation, Large));
        all.push(cases::linear_backward(shape(3, 5, 70), activation, Add, Large));
    }
    all
}

fn attention() -> Vec<Case> {
    vec![
        cases::attention(&[], 2, 8, true, Plain),
        cases::attention(&[1], 1, 8, false, Plain),
        cases::attention(&[1, 1, 2, 1, 17], 3, 8, true, Plain),
        cases::attention(&[33, 7], 2, 26, true, Plain),
        cases::attention(&[32, 16], 2, 32, false, Plain),
        cases::attention(&[3, 65], 2, 64, true, Plain),
        cases::attention(&[131], 1, 64, true, Plain),
        cases::attention(&[2, 261], 1, 8, true, Plain),
        cases::attention(&[19], 1, 128, false, Plain),
        cases::attention(&[70, 9], 1, 16, false, Large),
    ]
}

fn classify() -> Vec<Case> {
    vec![
        cases::classify(shape(0, 8, 5), true, Plain),
        cases::classify(shape(1, 3, 1), true, Plain),
        cases::classify(shape(32, 64, 2), true, Plain),
        cases::classify(shape(270, 13, 45), true, Plain),
        cases::classify(shape(5, 600, 33), true, Plain),
        cases::classify(shape(9, 24, 4100), true, Plain),
        cases::classify(shape(9, 24, 1031), false, Plain),
        cases::classify(shape(11, 16, 1031), true, Large),
        cases::classify(shape(7, 4, 4100), false, Ties),
        cases::classify(shape(7, 4, 6), true, Ties),
    ]
}

/// The operations that see a buffer as one run of elements.
fn flat() -> Vec<Case> {
    let mut all = vec![cases::adam_update(99, 0.0, 1e-19), cases::adam_update(99, 0.0, 0.0)];
    for len in [0, 1, 1024, 40_003] {
        all.push(cases::memory(len));
        all.push(cases::sum_of_squares(len, 3.0));
        all.push(cases::adam_update(len, 0.01, 1e-3));
    }
    for last in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        all.push(cases::sum_of_squares(1031, last));
    }
    all
}
