//! The arguments of the optimizers' operations. Every buffer but the working copy is `f32`.

use anyhow::{Result, ensure};

use crate::{Buffer, Element};

/// In this order, with no bias correction:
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
    /// Real: receives the new parameters, rounded. `None` where reals are `f32`.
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

impl AdamUpdate<'_> {
    /// `real` is the element that the backend computes in.
    pub fn validate(&self, real: Element) -> Result<()> {
        let len = self.parameters.len();
        let buffers = [
            ("parameters", Some(self.parameters), Element::Word),
            ("grads", Some(self.grads), Element::Word),
            ("first_moment", Some(self.first_moment), Element::Word),
            ("second_moment", Some(self.second_moment), Element::Word),
            ("working", self.working, real),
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
            real != Element::Word || self.working.is_none(),
            "adam_update: f32 parameters have no working copy"
        );
        Ok(())
    }
}

/// LAMB for one tensor. The gradient and the moments change as in `adam`; then:
///
/// ```text
/// u = (m / corrections[0]) / (√(v / corrections[1]) + epsilon) + weight_decay · p
/// p = p − rate(Σ p², Σ u²) · u
/// ```
#[derive(Clone, Copy)]
pub struct LambUpdate<'a> {
    pub adam: AdamUpdate<'a>,
    /// `1 − betaᵗ` for each moment.
    pub corrections: [f32; 2],
}

impl LambUpdate<'_> {
    /// The learning rate times ‖p‖ / ‖u‖, or times 1 if either is zero.
    pub fn rate(&self, parameter_squares: f64, direction_squares: f64) -> f32 {
        let has_both = parameter_squares > 0.0 && direction_squares > 0.0;
        let trust = if has_both { (parameter_squares / direction_squares).sqrt() } else { 1.0 };
        self.adam.learning_rate * trust as f32
    }
}

/// All that the host learns from the device in a step.
#[derive(Debug, PartialEq)]
pub struct Summary {
    /// Of the gradients.
    pub sum_of_squares: f64,
    pub totals: Vec<f32>,
}
