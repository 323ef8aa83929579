//! LAMB's update.

use super::adam::{AdamUpdate, update};
use super::*;
use crate::case::EDGE_LENGTHS;

/// LAMB for one tensor. Its sums have a fixed order. The gradient and the moments change as in
/// `adam`; then:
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

impl Operation for LambUpdate<'_> {
    fn check(&self, compute_type: Element) -> Result<()> {
        self.adam.check(compute_type)
    }

    fn reference(self) -> Result<()> {
        let directions = self.adam.directions(self.corrections)?;
        let squares = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum();
        let rate = self.rate(squares(&self.adam.parameters.host_read()?), squares(&directions));
        self.adam.descend(rate, &directions)
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick => vec![lamb_update(77, 0.01, [0.1, 1.0])],
        Depth::Full => {
            let mut all = vec![lamb_update(99, 0.0, [0.0, 1e-3]), lamb_update(99, 0.0, [0.1, 0.0])];
            all.extend(EDGE_LENGTHS.map(|len| lamb_update(len, 0.01, [0.1, 1e-3])));
            all
        }
        Depth::Production => vec![lamb_update(5_000_011, 0.01, [0.1, 1e-3])],
    }
}

/// `spreads` are the sizes of the parameters and of the gradients. Either may be zero.
fn lamb_update(len: usize, weight_decay: f32, spreads: [f32; 2]) -> Case {
    let name = format!("lamb_update len={len} weight_decay={weight_decay} spreads={spreads:?}");
    update(name, len, weight_decay, spreads, |backend, adam| {
        backend.lamb_update(LambUpdate { adam, corrections: [0.271, 0.003] })
    })
}
