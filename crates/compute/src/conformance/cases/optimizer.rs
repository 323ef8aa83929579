//! The gradient's norm and the update.

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use coord_job::Precision;

use super::{Case, case};
use crate::conformance::formats::rounded;
use crate::conformance::trial::Expect;
use crate::ops::{AdamUpdate, LambUpdate};
use crate::{Backend, Element};

pub fn sum_of_squares(len: usize, last: f32) -> Case {
    case(format!("sum_of_squares len={len} last={last}"), move |trial| {
        let mut values = trial.values(len, 1.0);
        values.last_mut().into_iter().for_each(|value| *value = last);
        let values = trial.buffer("values", Expect::Exact, &values)?;
        let sum = trial.backend.sum_of_squares(&values)?;
        trial.buffer("sum", Expect::Close, &[sum as f32]).map(drop)
    })
}

/// The one wait of a step.
pub fn summary(len: usize, totals: usize) -> Case {
    case(format!("sum_of_squares in a summary len={len} totals={totals}"), move |trial| {
        let (grads, totals) =
            (trial.input("grads", len, 1.0)?, trial.input("totals", totals, 9.0)?);
        trial.backend.start_summary(&grads, &totals)?;
        let summary = trial.backend.summary(&grads, &totals)?;
        trial.buffer("copied totals", Expect::Exact, &summary.totals)?;
        trial.buffer("sum", Expect::Close, &[summary.sum_of_squares as f32]).map(drop)
    })
}

/// `spread` is the size of the gradients; small ones make the second moment subnormal.
pub fn adam_update(len: usize, weight_decay: f32, spread: f32) -> Case {
    let name = format!("adam_update len={len} weight_decay={weight_decay} grads={spread:?}");
    update(name, len, weight_decay, [0.1, spread], |backend, op| backend.adam_update(op))
}

/// `spreads` are the sizes of the parameters and of the gradients. Either may be zero.
pub fn lamb_update(len: usize, weight_decay: f32, spreads: [f32; 2]) -> Case {
    let name = format!("lamb_update len={len} weight_decay={weight_decay} spreads={spreads:?}");
    update(name, len, weight_decay, spreads, |backend, adam| {
        backend.lamb_update(LambUpdate { adam, corrections: [0.271, 0.003] })
    })
}

fn update(
    name: String,
    len: usize,
    weight_decay: f32,
    [size, spread]: [f32; 2],
    apply: fn(&mut dyn Backend, AdamUpdate<'_>) -> Result<()>,
) -> Case {
    case(name, move |trial| {
        let squares: Vec<f32> = trial.values(len, spread).iter().map(|root| root * root).collect();
        let working = trial.real_output("working", Expect::Exact, len)?;
        let op = AdamUpdate {
            parameters: &trial.random("parameters", Expect::Exact, len, size)?,
            working: Some(&working).filter(|working| working.element() != Element::Word),
            grads: &trial.random("grads", Expect::Exact, len, spread)?,
            first_moment: &trial.random("first_moment", Expect::Exact, len, spread)?,
            second_moment: &trial.buffer("second_moment", Expect::Exact, &squares)?,
            grad_scale: 0.37,
            learning_rate: 0.03,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-6,
            weight_decay,
        };
        apply(trial.backend, op)?;
        if op.working.is_some() || trial.precision == Precision::F32 {
            return Ok(());
        }
        // The reference keeps no working copy, so what it would hold is rounded here.
        let mut parameters = vec![0.0; len];
        trial.backend.download(op.parameters, cast_slice_mut(&mut parameters))?;
        trial.backend.upload(cast_slice(&rounded(trial.precision, &parameters)), &working)
    })
}
