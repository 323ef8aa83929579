//! The check of a job's own layers finds what only their shapes and options show, and stays cheap.

use std::sync::atomic::{AtomicUsize, Ordering};

use coord_compute::conformance::{Oracle, REFERENCE, layers};
use coord_compute::ops::attention::Heads;
use coord_compute::ops::linear::Dense;
use coord_compute::ops::*;
use coord_compute::reference::Reference;
use coord_compute::{LayerShape, Limits};

use crate::intercept::{Hook, Intercepted};

/// Of one record, which may hold many documents.
fn limits(rows: usize) -> Limits {
    Limits {
        rows,
        width: 64,
        sequences: rows,
        sequence_length: rows,
        heads: 32,
        head_size: 128,
        position_bias: false,
        classified_rows: rows,
        classes: 1,
    }
}

/// The layer passes as it is, and fails with `symptom` under `fault`.
#[track_caller]
fn assert_caught(layer: LayerShape, fault: Hook, symptom: &str) {
    let limits = &limits(1500);
    layers::check(REFERENCE, &mut Reference::default(), limits, layer).unwrap();
    let backend = &mut Intercepted(Reference::default(), fault);
    let report = format!("{:#}", layers::check(REFERENCE, backend, limits, layer).unwrap_err());
    assert!(report.contains(symptom), "{report}");
}

#[test]
fn a_product_is_checked_with_its_own_bias_and_gate() {
    let layer = LayerShape::Linear(Dense::new(70, 24, 40).unbiased().gated(Activation::Silu));
    let unbiased: Hook = |call, backend| match call {
        Op::Linear(Linear { bias: None, .. }) => Ok(()),
        call => backend.run(call),
    };
    assert_caught(layer, unbiased, "the product[");
    let gate: Hook = |call, backend| match call {
        Op::Linear(op) if op.gated => backend.run(call).and_then(|()| backend.zero(op.output)),
        call => backend.run(call),
    };
    assert_caught(layer, gate, "output[");
    let gate_grad: Hook = |call, backend| match call {
        Op::LinearBackward(op) if op.gated => backend.zero(op.input_grad),
        call => backend.run(call),
    };
    assert_caught(layer, gate_grad, "input_grad[");
}

#[test]
fn a_long_record_is_checked_to_its_last_row() {
    let layer = LayerShape::Attention { heads: Heads::llama(2, 1, 2), length: 1500 };
    let last_row: Hook = |call, backend| match call {
        Op::Attention(op) if op.sequences.rows() == 1500 => {
            backend.run(call)?;
            backend.zero(&op.output.slice(op.output.len() - 2..op.output.len()))
        }
        call => backend.run(call),
    };
    assert_caught(layer, last_row, "lengths=[3, 1497]");
}

#[test]
fn the_check_of_a_long_record_takes_a_small_part_of_its_scores() {
    const LENGTH: usize = 32_768;
    static SCORES: AtomicUsize = AtomicUsize::new(0);
    let count: Hook = |call, _| {
        if let Op::Attention(op) = call {
            let of_sequence = |length| (0..length).map(move |at| op.visible(at, length).len());
            let scores: usize = op.sequences.lengths().flat_map(of_sequence).sum();
            SCORES.fetch_add(op.heads * scores, Ordering::Relaxed);
        }
        Ok(())
    };
    let idle: Oracle = || Ok(Box::new(Intercepted(Reference::default(), |_, _| Ok(()))));
    let layer = LayerShape::Attention { heads: Heads::llama(32, 8, 2), length: LENGTH };
    let backend = &mut Intercepted(Reference::default(), count);
    layers::check(idle, backend, &limits(LENGTH), layer).unwrap();
    let of_the_job = 32 * LENGTH * LENGTH / 2;
    assert!((LENGTH..of_the_job / 500).contains(&SCORES.load(Ordering::Relaxed)));
}
