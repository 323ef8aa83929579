//! The gradient's norm and the update.

use super::{Case, case};
use crate::conformance::trial::Expect;
use crate::ops::AdamUpdate;

pub fn sum_of_squares(len: usize, last: f32) -> Case {
    case(format!("sum_of_squares len={len} last={last}"), move |trial| {
        let mut values = trial.values(len, 1.0);
        values.last_mut().into_iter().for_each(|value| *value = last);
        let values = trial.buffer("values", Expect::Exact, &values)?;
        let sum = trial.backend.sum_of_squares(&values)?;
        trial.buffer("sum", Expect::Close, &[sum as f32]).map(drop)
    })
}

/// `spread` is the size of the gradients; small ones make the second moment subnormal.
pub fn adam_update(len: usize, weight_decay: f32, spread: f32) -> Case {
    let name = format!("adam_update len={len} weight_decay={weight_decay} grads={spread:?}");
    case(name, move |trial| {
        let squares: Vec<f32> = trial.values(len, spread).iter().map(|root| root * root).collect();
        let op = AdamUpdate {
            working: None,
            parameters: &trial.random("parameters", Expect::Exact, len, 0.1)?,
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
        trial.backend.adam_update(op)
    })
}
