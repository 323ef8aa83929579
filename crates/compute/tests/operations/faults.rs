//! The conformance suite finds a backend that is wrong in any one way, and names the operation.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use coord_compute::conformance::{Depth, check, run};
use coord_compute::ops::*;
use coord_compute::reference::Reference;
use coord_compute::{Backend, Buffer, Dropout, HostStorage};

use crate::intercept::{Hook, Intercepted};

/// Every failure must be in `operation`, and the report must hold `symptom`.
#[track_caller]
fn assert_caught(depth: Depth, operation: &str, symptom: &str, hook: Hook) {
    let mut backend = Intercepted(Reference::default(), hook);
    for outcome in run(&mut backend, depth).iter().filter(|outcome| outcome.result.is_err()) {
        assert!(outcome.case.starts_with(operation), "{outcome:?}");
    }
    let report = format!("{:#}", check(&mut backend, depth).unwrap_err());
    assert!(report.contains(operation) && report.contains(symptom), "{report}");
}

/// A hook that runs `$wrong` in place of the calls that match.
macro_rules! fault {
    ($backend:ident, $pattern:pat $(if $guard:expr)? => $wrong:expr) => {
        |call, $backend| match call {
            $pattern $(if $guard)? => $wrong,
            call => $backend.run(call),
        }
    };
}

fn then_edit(
    call: Op<'_>,
    backend: &mut dyn Backend,
    buffer: &Buffer,
    edit: impl FnMut(&mut u32),
) -> Result<()> {
    backend.run(call)?;
    buffer.host_write::<u32>()?.iter_mut().for_each(edit);
    Ok(())
}

fn rekeyed(dropout: Dropout<'_>) -> Dropout<'_> {
    Dropout { key: dropout.key as u32 as u64, ..dropout }
}

#[test]
fn a_backend_without_faults_passes() {
    check(&mut Intercepted(Reference::default(), |call, b| b.run(call)), Depth::Full).unwrap();
}

#[test]
fn the_quick_check_catches_a_fault_in_each_operation() {
    let faults: [(&str, &str, Hook); 19] = [
        ("memory", "zeroed[0]", fault!(b, Op::Zero(_) => Ok(()))),
        (
            "gather_rows",
            "store=Add",
            fault!(b, Op::GatherRows(op) =>
            b.gather_rows(GatherRows { store: Store::Overwrite, ..op })),
        ),
        (
            "scatter_add_rows",
            "table[",
            fault!(b, call @ Op::ScatterAddRows(op) =>
            b.zero(op.table).and_then(|()| b.run(call))),
        ),
        (
            "dropout",
            "values[",
            fault!(b, Op::ApplyDropout(op) =>
            b.dropout(op.values, op.width, rekeyed(op.dropout))),
        ),
        (
            "linear rows=7",
            "GeluErf",
            fault!(b,
            Op::Linear(op @ Linear { activation: Some((Activation::GeluErf, argument)), .. }) =>
            b.linear(Linear { activation: Some((Activation::GeluTanh, argument)), ..op })),
        ),
        (
            "linear_backward",
            "weight_grad[",
            fault!(b, call @ Op::LinearBackward(op) =>
            b.zero(op.weight_grad).and_then(|()| b.run(call))),
        ),
        (
            "add_norm rows",
            "input[",
            fault!(b, Op::AddNorm(op) =>
            b.add_norm(AddNorm { epsilon: 0.0, ..op })),
        ),
        (
            "add_norm_backward",
            "input_grad[",
            fault!(b, Op::AddNormBackward(op) =>
            b.add_norm_backward(AddNormBackward { dropout: None, ..op })),
        ),
        (
            "attention",
            "output[",
            fault!(b, Op::Attention(op) =>
            b.attention(Attention { dropout: op.dropout.map(rekeyed), ..op })),
        ),
        (
            "linear_backward",
            "input_bias_grad[",
            fault!(b, Op::LinearBackward(op) =>
            b.linear_backward(LinearBackward { input_bias_grad: None, ..op })),
        ),
        (
            "add_norm_backward",
            "input_bias_grad[",
            fault!(b, Op::AddNormBackward(op) =>
            b.add_norm_backward(AddNormBackward { input_bias_grad: None, ..op })),
        ),
        (
            "attention",
            "qkv_bias_grad[",
            fault!(b, Op::AttentionBackward(op) =>
            b.attention_backward(AttentionBackward { qkv_bias_grad: None, ..op })),
        ),
        ("attention", "qkv_grad[0] is NaN", fault!(b, Op::AttentionBackward(_) => Ok(()))),
        (
            "classify",
            "totals[1]",
            fault!(b, call @ Op::Classify(op) =>
            then_edit(call, b, &op.totals.slice(1..2), |bits| *bits = 2.5f32.to_bits())),
        ),
        (
            "sum_of_squares",
            "sum[0]",
            fault!(b, Op::SumOfSquares(op) =>
            b.sum_of_squares(&op.values.prefix(op.values.len() - 1)).map(|sum| op.sum.set(sum))),
        ),
        (
            "adam_update",
            "parameters[0]",
            fault!(b, call @ Op::AdamUpdate(op) =>
            then_edit(call, b, op.parameters, |bits| *bits ^= 1)),
        ),
        ("lamb_update", "parameters[0]", fault!(b, Op::LambUpdate(op) => b.adam_update(op.adam))),
        (
            "muon_update",
            "working[",
            fault!(b, Op::MuonUpdate(op @ MuonUpdate { shape: [rows, columns], .. }) =>
            b.muon_update(MuonUpdate { shape: [columns, rows], ..op })),
        ),
        (
            "classify",
            "_grad[",
            fault!(b, Op::Classify(op) =>
            b.classify(Classify { grads: op.grads.map(|it| ClassifyGrads { z_loss: 0.0, ..it }), ..op })),
        ),
    ];
    for (operation, symptom, hook) in faults {
        assert_caught(Depth::Quick, operation, symptom, hook);
    }
}

#[test]
fn the_precision_of_tf32_is_not_enough() {
    let hook: Hook = fault!(b, call @ Op::Linear(op) =>
        then_edit(call, b, op.output, |bits| *bits = (*bits + 0x1000) & !0x1fff));
    assert_caught(Depth::Quick, "linear", "output[", hook);
}

#[test]
fn a_changed_input_is_caught() {
    let hook: Hook =
        fault!(b, call @ Op::AddNorm(op) => then_edit(call, b, op.gain, |bits| *bits ^= 1));
    assert_caught(Depth::Quick, "add_norm", "gain[0]", hook);
}

#[test]
fn bits_that_change_from_run_to_run_are_caught() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let hook: Hook = fault!(b, call @ Op::Attention(op) => {
        let noise = CALLS.fetch_add(1, Ordering::Relaxed) % 2;
        then_edit(call, b, op.log_sum_exp, |bits| *bits ^= noise)
    });
    assert_caught(Depth::Full, "attention", "a second run", hook);
}

#[test]
fn an_assumed_alignment_is_caught() {
    let hook: Hook = fault!(b, Op::Zero(Zero(buffer))
        if buffer.storage::<HostStorage>().unwrap().1.start % 4 != 0 => Ok(()));
    assert_caught(Depth::Full, "memory", "unaligned", hook);
}

#[test]
fn a_hidden_nan_is_caught() {
    let hook: Hook = fault!(b, Op::SumOfSquares(op) =>
        b.sum_of_squares(op.values).map(|sum| op.sum.set(sum.max(0.0))));
    assert_caught(Depth::Full, "sum_of_squares", "last=NaN", hook);
}
