//! The gradient's norm.

use std::cell::Cell;

use super::scalar::{dot, read};
use super::*;
use crate::case::EDGE_LENGTHS;

/// The sum is not finite if any element is not. Replicas must agree on it, so its bits are the same
/// for any thread count, instruction set or card of one backend.
#[derive(Clone, Copy)]
pub struct SumOfSquares<'a> {
    /// `f32`
    pub values: &'a Buffer,
    /// Receives the sum. The call waits for it.
    pub sum: &'a Cell<f64>,
}

impl Operation for SumOfSquares<'_> {
    fn check(&self, _: Element) -> Result<()> {
        Ok(())
    }

    fn reference(self) -> Result<()> {
        let values = read(self.values)?;
        self.sum.set(dot(&values, &values));
        Ok(())
    }
}

/// All that the host learns from the device in a step.
#[derive(Debug, PartialEq)]
pub struct Summary {
    /// Of the gradients.
    pub sum_of_squares: f64,
    pub totals: Vec<f32>,
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick => vec![sum_of_squares(77, 0.5), summary(77, 4)],
        Depth::Full => {
            let mut all = Vec::from(EDGE_LENGTHS.map(|len| sum_of_squares(len, 3.0)));
            all.extend(EDGE_LENGTHS.map(|len| summary(len, len % 7)));
            let not_finite = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
            all.extend(not_finite.map(|last| sum_of_squares(1031, last)));
            all
        }
        Depth::Production => vec![sum_of_squares(20_000_003, 3.0)],
    }
}

fn sum_of_squares(len: usize, last: f32) -> Case {
    case(format!("sum_of_squares len={len} last={last}"), move |trial| {
        let mut values = trial.values(len, 1.0);
        values.last_mut().into_iter().for_each(|value| *value = last);
        let values = trial.buffer("values", Expect::Exact, &values)?;
        let sum = trial.backend.sum_of_squares(&values)?;
        trial.buffer("sum", Expect::Close, &[sum as f32]).map(drop)
    })
}

/// The one wait of a step.
fn summary(len: usize, totals: usize) -> Case {
    case(format!("sum_of_squares in a summary len={len} totals={totals}"), move |trial| {
        let grads = trial.f32_input("grads", len, 1.0)?;
        let totals = trial.f32_input("totals", totals, 9.0)?;
        trial.backend.start_summary(&grads, &totals)?;
        let summary = trial.backend.summary(&grads, &totals)?;
        trial.buffer("copied totals", Expect::Exact, &summary.totals)?;
        trial.buffer("sum", Expect::Close, &[summary.sum_of_squares as f32]).map(drop)
    })
}
