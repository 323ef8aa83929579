//! The shapes and variants that each depth runs.

use coord_job::Precision;

use super::cases::Data::{Large, Plain, Ties};
use super::cases::{self, Case, Classifier, Heads, Norm, Table};
use super::{Depth, production};
use crate::Limits;
use crate::ops::Activation::{self, GeluErf, GeluTanh, Relu, Tanh};
use crate::ops::LinearShape;
use crate::ops::Store::{Add, Overwrite};

const ACTIVATIONS: [Option<Activation>; 5] =
    [None, Some(GeluErf), Some(GeluTanh), Some(Relu), Some(Tanh)];

const QUICK_LIMITS: Limits = Limits {
    rows: 70,
    width: 192,
    sequences: 3,
    sequence_length: 67,
    heads: 2,
    head_size: 64,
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
    classified_rows: 270,
    classes: 4100,
};

/// The cases, and limits that they all keep to.
pub fn at(depth: Depth, precision: Precision) -> (Limits, Vec<Case>) {
    match depth {
        Depth::Quick => (QUICK_LIMITS, quick(precision)),
        Depth::Full => {
            let groups = [
                quick(precision),
                by_row(),
                norm(),
                linear(),
                attention(),
                classify(precision),
                flat(),
            ];
            (FULL_LIMITS, groups.into_iter().flatten().collect())
        }
        Depth::Production => (production::LIMITS, production::cases()),
    }
}

fn shape(rows: usize, inputs: usize, outputs: usize) -> LinearShape {
    LinearShape { rows, inputs, outputs }
}

/// A GPU takes its fast paths where widths are multiples of 8, so each operation has both kinds.
fn quick(precision: Precision) -> Vec<Case> {
    let mut all = vec![
        cases::memory(7),
        cases::sum_of_squares(77, 0.5),
        cases::summary(77, 4),
        cases::adam_update(77, 0.01, 1.0),
        cases::lamb_update(77, 0.01, [0.1, 1.0]),
        Heads::new(2, 6).undropped().attend(&[5, 1, 3], Plain),
        Heads::new(2, 6).attend(&[5, 1, 3], Plain),
        Heads::new(1, 6).causal().biased(3, 2).attend(&[5], Plain),
        Classifier::new(7, 11, 37).classify(Plain),
        Classifier::new(7, 11, 37).evaluating().classify(Plain),
        Classifier::new(7, 16, 37).unbiased().classify(Plain),
    ];
    for (inputs, width) in [(11, 19), (8, 24)] {
        let layer = shape(7, inputs, width);
        all.extend([Overwrite, Add].map(|store| cases::gather_rows(7, width, 5, store)));
        all.push(cases::scatter_add_rows(70, width, 2, Table::Gradient));
        all.push(cases::scatter_add_rows(7, width, 5, Table::Real));
        all.push(cases::dropout(7, width));
        all.push(cases::linear_backward(layer, None, Add, Plain));
        for activation in ACTIVATIONS {
            all.push(cases::linear(layer, activation, Plain));
            all.push(cases::linear_backward(layer, activation, Overwrite, Plain));
        }
        for on in [false, true] {
            let norm = Norm { dropout: on, residual: on, sum: !on, ..Norm::new(7, width) };
            all.extend([norm.forward(Plain), norm.backward()]);
        }
    }
    if precision != Precision::F32 {
        all.extend([
            cases::narrow(7),
            Heads::new(1, 64).attend(&[67], Plain),
            Heads::new(1, 64).undropped().causal().attend(&[1, 19], Plain),
            Heads::new(1, 64).biased(32, 9).attend(&[35], Plain),
            Heads::new(1, 32).causal().attend(&[67], Plain),
            Heads::new(1, 32).undropped().attend(&[19, 1], Plain),
        ]);
    }
    all
}

fn by_row() -> Vec<Case> {
    let mut all = vec![
        cases::wrong_length(),
        cases::dropout_at_the_threshold(),
        cases::scatter_add_rows(300, 33, 2, Table::Gradient),
        cases::scatter_add_rows(256, 264, 1, Table::Gradient),
        cases::scatter_add_rows(2100, 8, 700, Table::Gradient),
        cases::scatter_add_rows(8300, 1, 3, Table::Gradient),
        cases::scatter_add_rows(130, 16, 7, Table::Real),
    ];
    for (rows, width) in [(0, 8), (1, 1), (3, 1100), (33, 64), (2, 264), (270, 26)] {
        all.push(cases::gather_rows(rows, width, 9, Overwrite));
        all.push(cases::gather_rows(rows, width, 9, Add));
        all.push(cases::scatter_add_rows(rows, width, 40, Table::Gradient));
        all.push(cases::dropout(rows, width));
    }
    all
}

fn norm() -> Vec<Case> {
    let mut all = Vec::new();
    for width in [130, 136] {
        let undropped = Norm { dropout: false, ..Norm::new(5, width) };
        all.push(undropped.forward(Large));
        all.push(Norm { residual: false, ..undropped }.forward(Ties));
    }
    let shapes = [(0, 8), (1, 3), (3, 1100), (33, 64), (270, 26), (270, 8), (9, 776), (5, 1024)];
    for (index, (rows, width)) in shapes.into_iter().chain([(3, 1032)]).enumerate() {
        let norm = Norm { sum: index % 2 == 0, ..Norm::new(rows, width) };
        all.extend([norm.forward(Plain), norm.backward()]);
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
        (shape(35, 24, 1048), Some(GeluErf), Add),
        (shape(133, 16, 40), Some(GeluTanh), Add),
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
        Heads::new(2, 8).attend(&[], Plain),
        Heads::new(2, 64).attend(&[], Plain),
        Heads::new(1, 8).undropped().attend(&[1], Plain),
        Heads::new(3, 8).attend(&[1, 1, 2, 1, 17], Plain),
        Heads::new(2, 64).attend(&[1, 1, 2, 1, 17], Plain),
        Heads::new(2, 26).attend(&[33, 7], Plain),
        Heads::new(2, 32).undropped().attend(&[32, 16, 64], Plain),
        Heads::new(2, 64).attend(&[3, 65], Plain),
        Heads::new(1, 64).attend(&[131], Plain),
        Heads::new(1, 32).attend(&[2, 261], Plain),
        Heads::new(1, 128).undropped().attend(&[19], Plain),
        Heads::new(1, 16).undropped().attend(&[70, 9], Large),
        Heads::new(1, 32).undropped().attend(&[70, 9], Large),
        Heads::new(2, 64).causal().attend(&[1, 131], Plain),
        Heads::new(1, 32).undropped().causal().attend(&[128], Plain),
        Heads::new(1, 8).causal().attend(&[2, 261], Plain),
        Heads::new(2, 6).undropped().biased(3, 2).attend(&[5, 1, 3], Plain),
        Heads::new(2, 64).biased(32, 127).attend(&[70, 9], Plain),
        Heads::new(1, 64).causal().biased(64, 100).attend(&[1, 150], Plain),
        Heads::new(1, 72).biased(64, 40).attend(&[19], Plain),
        Heads::new(2, 8).biased(32, 40).attend(&[150], Plain),
        Heads::new(1, 8).causal().biased(5, 9).attend(&[140], Plain),
    ]
}

fn classify(precision: Precision) -> Vec<Case> {
    let mut all = vec![
        Classifier::new(0, 8, 5).classify(Plain),
        Classifier::new(1, 3, 1).classify(Plain),
        Classifier::new(32, 64, 2).classify(Plain),
        Classifier::new(270, 13, 45).classify(Plain),
        Classifier::new(5, 600, 33).classify(Plain),
        Classifier::new(9, 16, 72).classify(Plain),
        Classifier::new(9, 24, 4100).classify(Plain),
        Classifier::new(9, 24, 1031).evaluating().classify(Plain),
        Classifier::new(9, 24, 1031).unbiased().classify(Plain),
        Classifier::new(7, 4, 4100).evaluating().classify(Ties),
        Classifier::new(7, 4, 6).classify(Ties),
    ];
    // In 16 bits, the rounding of logits in the hundreds leaves nothing of their probabilities.
    all.extend(
        (precision == Precision::F32).then(|| Classifier::new(11, 16, 1031).classify(Large)),
    );
    all
}

/// The operations that see a buffer as one run of elements.
fn flat() -> Vec<Case> {
    let mut all = vec![cases::adam_update(99, 0.0, 1e-19), cases::adam_update(99, 0.0, 0.0)];
    for len in [0, 1, 1024, 40_003] {
        all.push(cases::memory(len));
        all.push(cases::sum_of_squares(len, 3.0));
        all.push(cases::summary(len, len % 7));
        all.push(cases::adam_update(len, 0.01, 1e-3));
        all.push(cases::lamb_update(len, 0.01, [0.1, 1e-3]));
    }
    for spreads in [[0.0, 1e-3], [0.1, 0.0]] {
        all.push(cases::lamb_update(99, 0.0, spreads));
    }
    for last in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        all.push(cases::sum_of_squares(1031, last));
    }
    all
}
