//! Clips a gradient and applies it, with one of the algorithms of an [`OptimizerSpec`].

use std::ops::Range;

use anyhow::Result;
use coord_compute::ops::{AdamUpdate, LambUpdate};
use coord_compute::{Backend, Buffer};
use coord_job::{Algorithm, OptimizerSpec};

use crate::{Layout, Weights};

pub struct Optimizer {
    spec: OptimizerSpec,
    pieces: Vec<Piece>,
    first_moment: Buffer,
    second_moment: Buffer,
}

/// A range of the flat buffers that one operation updates.
#[derive(Debug, PartialEq)]
struct Piece {
    range: Range<usize>,
    decays: bool,
}

/// What differs from one update to the next.
#[derive(Clone, Copy)]
pub struct Update {
    /// Counts the updates from 1, leaving out skipped steps.
    pub number: u64,
    pub learning_rate: f64,
    /// Finite, and with the loss scale divided out.
    pub grad_norm: f64,
    /// What the stored gradients are too large by.
    pub loss_scale: f64,
}

impl Optimizer {
    pub fn allocate(
        backend: &mut dyn Backend,
        spec: &OptimizerSpec,
        layout: &Layout,
    ) -> Result<Self> {
        Ok(Self {
            spec: spec.clone(),
            pieces: pieces(spec, layout),
            first_moment: backend.allocate(layout.buffer_len())?,
            second_moment: backend.allocate(layout.buffer_len())?,
        })
    }

    /// The flat buffers of state, each with the prefix of its tensors' names in a checkpoint.
    pub fn moments(&self) -> [(&'static str, &Buffer); 2] {
        [("m.", &self.first_moment), ("v.", &self.second_moment)]
    }

    /// Uses up the gradients, leaving them zero. It does not wait for the device.
    pub fn update(
        &self,
        backend: &mut dyn Backend,
        weights: &Weights,
        update: Update,
    ) -> Result<()> {
        let spec = &self.spec;
        let grad_scale = self.clipping(update.grad_norm) / update.loss_scale;
        // Not the system's `pow`, whose last bit may differ between the hosts of a job.
        let corrections =
            [spec.beta1, spec.beta2].map(|beta| 1.0 - libm::pow(beta, update.number as f64));
        // Uni-Core corrects the size of the step, but not that of the decay.
        let step_size = match spec.algorithm {
            Algorithm::UniCoreAdam => corrections[1].sqrt() / corrections[0],
            Algorithm::GoogleAdam | Algorithm::Lamb => 1.0,
        };
        for Piece { range, decays } in &self.pieces {
            let part = |flat: &Buffer| flat.slice(range.clone());
            let working = weights.working().map(part);
            let adam = AdamUpdate {
                parameters: &part(weights.values()),
                working: working.as_ref(),
                grads: &part(weights.sums()),
                first_moment: &part(&self.first_moment),
                second_moment: &part(&self.second_moment),
                grad_scale: grad_scale as f32,
                learning_rate: (update.learning_rate * step_size) as f32,
                beta1: spec.beta1 as f32,
                beta2: spec.beta2 as f32,
                epsilon: spec.epsilon as f32,
                weight_decay: if *decays { (spec.weight_decay / step_size) as f32 } else { 0.0 },
            };
            if spec.algorithm == Algorithm::Lamb {
                let corrections = corrections.map(|correction| correction as f32);
                backend.lamb_update(LambUpdate { adam, corrections })?;
            } else {
                backend.adam_update(adam)?;
            }
        }
        Ok(())
    }

    fn clipping(&self, grad_norm: f64) -> f64 {
        let margin = if self.spec.algorithm == Algorithm::UniCoreAdam { 1e-6 } else { 0.0 };
        let limit = self.spec.clip_norm;
        if limit > 0.0 { (limit / (grad_norm + margin)).min(1.0) } else { 1.0 }
    }
}

/// LAMB takes each tensor alone. Adam takes neighbours that decay alike together, with the zeros
/// between them.
fn pieces(spec: &OptimizerSpec, layout: &Layout) -> Vec<Piece> {
    let is_spared = |name: &str| spec.no_decay_names.iter().any(|part| name.contains(part));
    let tensors = layout.tensors().iter().map(|tensor| Piece {
        range: tensor.range.clone(),
        decays: tensor.range.start < layout.decayed_len() && !is_spared(&tensor.name),
    });
    let mut pieces: Vec<_> = tensors.collect();
    pieces.sort_by_key(|piece| piece.range.start);
    pieces.dedup_by(|next, piece| {
        let joins = spec.algorithm != Algorithm::Lamb && next.decays == piece.decays;
        if joins {
            piece.range.end = next.range.end;
        }
        joins
    });
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Blueprint, Init};

    #[test]
    fn adam_takes_runs_of_tensors_and_lamb_each_part_of_a_fused_matrix() {
        let mut blueprint = Blueprint::default();
        let mut declare = |names: &[&str], shape: &[usize]| {
            let names = names.iter().map(|&name| name.into()).collect();
            blueprint.parameter(names, shape, Init::Constant(0.0));
        };
        declare(&["table"], &[2, 3]);
        declare(&["query", "key"], &[2, 2]);
        declare(&["gain"], &[3]);
        let found = |spec: &OptimizerSpec| -> Vec<_> {
            pieces(spec, &blueprint.layout()).into_iter().map(|it| (it.range, it.decays)).collect()
        };
        let mut adam = OptimizerSpec::google(1.0, 0);
        assert_eq!(found(&adam), [(0..22, true), (32..35, false)]);
        adam.no_decay_names = vec!["tab".into()];
        assert_eq!(found(&adam), [(0..8, true), (16..35, false)]);
        let lamb = found(&OptimizerSpec::nvidia_lamb(1.0, 0));
        assert_eq!(lamb, [(0..4, true), (4..8, true), (16..22, true), (32..35, false)]);
    }
}
