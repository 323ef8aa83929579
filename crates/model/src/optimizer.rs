//! The optimizer and the schedule of Google's BERT.

use anyhow::Result;
use coord_compute::ops::AdamUpdate;
use coord_compute::{Backend, Buffer};
use coord_job::OptimizerSpec;

use crate::{Layout, Weights};

/// Adam with a clipped gradient, decoupled weight decay and no bias correction.
pub struct Adam {
    spec: OptimizerSpec,
    first_moment: Buffer,
    second_moment: Buffer,
}

pub enum Update {
    /// With the gradient's norm before clipping.
    Applied { grad_norm: f64 },
    /// The gradient was not finite.
    Skipped,
}

impl Adam {
    pub fn allocate(
        backend: &mut dyn Backend,
        spec: &OptimizerSpec,
        layout: &Layout,
    ) -> Result<Self> {
        Ok(Self {
            spec: spec.clone(),
            first_moment: backend.allocate(layout.buffer_len())?,
            second_moment: backend.allocate(layout.buffer_len())?,
        })
    }

    /// The flat buffers of state, each with the prefix of its tensors' names in a checkpoint.
    pub fn moments(&self) -> [(&'static str, &Buffer); 2] {
        [("m.", &self.first_moment), ("v.", &self.second_moment)]
    }

    /// Uses up the gradients, leaving them zero.
    pub fn update(
        &self,
        backend: &mut dyn Backend,
        weights: &Weights,
        learning_rate: f64,
    ) -> Result<Update> {
        let (spec, layout, grads) = (&self.spec, weights.layout(), weights.grads());
        let grad_norm = backend.sum_of_squares(&grads)?.sqrt();
        if !grad_norm.is_finite() {
            backend.zero(&grads)?;
            return Ok(Update::Skipped);
        }
        let grad_scale = if grad_norm > spec.clip_norm { spec.clip_norm / grad_norm } else { 1.0 };
        let (matrices, vectors) =
            (0..layout.decayed_len(), layout.decayed_len()..layout.buffer_len());
        for (range, weight_decay) in [(matrices, spec.weight_decay), (vectors, 0.0)] {
            backend.adam_update(AdamUpdate {
                parameters: &weights.values().slice(range.clone()),
                working: weights.working().map(|all| all.slice(range.clone())).as_ref(),
                grads: &grads.slice(range.clone()),
                first_moment: &self.first_moment.slice(range.clone()),
                second_moment: &self.second_moment.slice(range),
                grad_scale: grad_scale as f32,
                learning_rate: learning_rate as f32,
                beta1: spec.beta1 as f32,
                beta2: spec.beta2 as f32,
                epsilon: spec.epsilon as f32,
                weight_decay: weight_decay as f32,
            })?;
        }
        Ok(Update::Applied { grad_norm })
    }
}
