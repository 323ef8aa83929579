//! Adam's update. Its reference computes in `f32`, because the contract fixes every rounding.

use bytemuck::{cast_slice, cast_slice_mut};

use super::*;
use crate::Backend;
use crate::case::EDGE_LENGTHS;
use crate::case::formats::rounded;

/// Every buffer but the working copy is `f32`. There is no bias correction. The steps are taken in
/// this order, and each is rounded on its own, never fused, so that replicas stay identical:
///
/// ```text
/// g = grad · grad_scale
/// m = beta1 · m + (1 − beta1) · g
/// v = beta2 · v + (1 − beta2) · (g · g)
/// p = p − learning_rate · (m / (√v + epsilon) + weight_decay · p)
/// grad = 0
/// ```
#[derive(Clone, Copy)]
pub struct AdamUpdate<'a> {
    pub parameters: &'a Buffer,
    /// Receives the new parameters, rounded to the compute type. `None` where that is `f32`.
    pub working: Option<&'a Buffer>,
    pub grads: &'a Buffer,
    pub first_moment: &'a Buffer,
    pub second_moment: &'a Buffer,
    pub grad_scale: f32,
    pub learning_rate: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
    pub weight_decay: f32,
}

impl Operation for AdamUpdate<'_> {
    fn check(&self, compute_type: Element) -> Result<()> {
        let len = self.parameters.len();
        let buffers = [
            ("parameters", Some(self.parameters), Element::Word),
            ("grads", Some(self.grads), Element::Word),
            ("first_moment", Some(self.first_moment), Element::Word),
            ("second_moment", Some(self.second_moment), Element::Word),
            ("working", self.working, compute_type),
        ];
        for (name, buffer, element) in buffers {
            let Some(buffer) = buffer else { continue };
            ensure!(
                (buffer.len(), buffer.element()) == (len, element),
                "adam_update: {name} has {} elements of {:?}, not {len} of {element:?}",
                buffer.len(),
                buffer.element()
            );
        }
        ensure!(
            compute_type != Element::Word || self.working.is_none(),
            "adam_update: f32 parameters have no working copy"
        );
        Ok(())
    }

    fn reference(self) -> Result<()> {
        self.descend(self.learning_rate, &self.directions([1.0, 1.0])?)
    }
}

impl AdamUpdate<'_> {
    /// Moves the gradients into the moments.
    pub(super) fn directions(self, [first, second]: [f32; 2]) -> Result<Vec<f32>> {
        let p = self.parameters.host_read::<f32>()?;
        let mut grads = self.grads.host_write::<f32>()?;
        let mut m = self.first_moment.host_write::<f32>()?;
        let mut v = self.second_moment.host_write::<f32>()?;
        let direction = |i: usize| {
            let g = std::mem::take(&mut grads[i]) * self.grad_scale;
            m[i] = self.beta1 * m[i] + (1.0 - self.beta1) * g;
            v[i] = self.beta2 * v[i] + (1.0 - self.beta2) * (g * g);
            m[i] / first / ((v[i] / second).sqrt() + self.epsilon) + self.weight_decay * p[i]
        };
        Ok((0..p.len()).map(direction).collect())
    }

    pub(super) fn descend(self, rate: f32, directions: &[f32]) -> Result<()> {
        for (parameter, direction) in
            self.parameters.host_write::<f32>()?.iter_mut().zip(directions)
        {
            *parameter -= rate * direction;
        }
        Ok(())
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick => vec![adam_update(77, 0.01, 1.0)],
        Depth::Full => {
            let mut all = vec![adam_update(99, 0.0, 1e-19), adam_update(99, 0.0, 0.0)];
            all.extend(EDGE_LENGTHS.map(|len| adam_update(len, 0.01, 1e-3)));
            all
        }
        Depth::Production => vec![adam_update(5_000_011, 0.01, 1e-3)],
    }
}

/// `spread` is the size of the gradients; small ones make the second moment subnormal.
fn adam_update(len: usize, weight_decay: f32, spread: f32) -> Case {
    let name = format!("adam_update len={len} weight_decay={weight_decay} grads={spread:?}");
    update(name, len, weight_decay, [0.1, spread], |backend, op| backend.adam_update(op))
}

pub(super) fn update(
    name: String,
    len: usize,
    weight_decay: f32,
    [size, spread]: [f32; 2],
    apply: fn(&mut dyn Backend, AdamUpdate<'_>) -> Result<()>,
) -> Case {
    case(name, move |trial| {
        let squares: Vec<f32> = trial.values(len, spread).iter().map(|root| root * root).collect();
        let working = trial.output("working", Expect::Exact, len)?;
        let op = AdamUpdate {
            parameters: &trial.f32_random("parameters", Expect::Exact, len, size)?,
            working: Some(&working).filter(|working| working.element() != Element::Word),
            grads: &trial.f32_random("grads", Expect::Exact, len, spread)?,
            first_moment: &trial.f32_random("first_moment", Expect::Exact, len, spread)?,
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
