//! The optimizers, in `f32`, because the contract fixes every rounding.

use anyhow::Result;

use crate::Element;
use crate::ops::{AdamUpdate, LambUpdate};

pub(super) fn adam(op: AdamUpdate<'_>) -> Result<()> {
    let directions = directions(op, [1.0, 1.0])?;
    descend(op, op.learning_rate, &directions)
}

pub(super) fn lamb(op: LambUpdate<'_>) -> Result<()> {
    let directions = directions(op.adam, op.corrections)?;
    let squares = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum();
    let rate = op.rate(squares(&op.adam.parameters.host_read()?), squares(&directions));
    descend(op.adam, rate, &directions)
}

/// Moves the gradients into the moments.
fn directions(op: AdamUpdate<'_>, [first, second]: [f32; 2]) -> Result<Vec<f32>> {
    op.validate(Element::Word)?;
    let (p, mut grads) = (op.parameters.host_read::<f32>()?, op.grads.host_write::<f32>()?);
    let mut m = op.first_moment.host_write::<f32>()?;
    let mut v = op.second_moment.host_write::<f32>()?;
    let direction = |i: usize| {
        let g = std::mem::take(&mut grads[i]) * op.grad_scale;
        m[i] = op.beta1 * m[i] + (1.0 - op.beta1) * g;
        v[i] = op.beta2 * v[i] + (1.0 - op.beta2) * (g * g);
        m[i] / first / ((v[i] / second).sqrt() + op.epsilon) + op.weight_decay * p[i]
    };
    Ok((0..p.len()).map(direction).collect())
}

fn descend(op: AdamUpdate<'_>, rate: f32, directions: &[f32]) -> Result<()> {
    for (parameter, direction) in op.parameters.host_write::<f32>()?.iter_mut().zip(directions) {
        *parameter -= rate * direction;
    }
    Ok(())
}
