//! Holds the optimizer's state on a device, clips a gradient and applies it.

use std::ops::Range;

use anyhow::Result;
use coord_compute::{Backend, Buffer};
use coord_job::{Algorithm, OptimizerSpec};
use coord_model::{Layout, StoredTensor, Weights};

use crate::groups::{ParameterGroup, Span, spans};
use crate::muon::scratch_len;
use crate::rule::{Arguments, Update};
use crate::state::{StateLayout, state_layouts};

pub struct Optimizer {
    spec: OptimizerSpec,
    state: Vec<(StateLayout, Buffer)>,
    scratch: Buffer,
    calls: Vec<Call>,
}

/// One call of a group's rule.
struct Call {
    group: ParameterGroup,
    range: Range<usize>,
    first_tensor: StoredTensor,
    starts: Vec<usize>,
    state: Vec<Buffer>,
}

impl Optimizer {
    pub fn allocate(
        backend: &mut dyn Backend,
        spec: &OptimizerSpec,
        model: &Layout,
    ) -> Result<Self> {
        let mut state = Vec::new();
        for layout in state_layouts(spec.algorithm, model) {
            let buffer = backend.allocate(layout.len)?;
            state.push((layout, buffer));
        }
        let call = |Span { group, range, tensors }| {
            let starts: Vec<_> = tensors.iter().map(|it| it.range.start - range.start).collect();
            let last = tensors.len() - 1;
            let part = |name: &&str| {
                let (layout, buffer) = state.iter().find(|(layout, _)| layout.name == *name)?;
                let start = layout.start_of(tensors[0])?;
                let is_as_far_apart = layout.start_of(tensors[last])? == start + starts[last];
                is_as_far_apart.then(|| buffer.slice(start..start + range.len()))
            };
            let state: Option<_> = group.rule.state.iter().map(part).collect();
            let state = state.expect("the state is laid out from the same rules");
            Call { group, range, first_tensor: tensors[0].clone(), starts, state }
        };
        let is_batched = backend.batches_products();
        let calls = spans(spec, model, is_batched).into_iter().map(call).collect();
        let scratch = match scratch_len(spec.algorithm, model, is_batched) {
            // It is never used, and a card cannot allocate nothing.
            0 => state[0].1.prefix(0),
            len => backend.allocate_as(backend.compute_type(), len)?,
        };
        Ok(Self { spec: spec.clone(), state, scratch, calls })
    }

    /// Each kind of state, with the buffer that holds it.
    pub fn state(&self) -> &[(StateLayout, Buffer)] {
        &self.state
    }

    /// Puts the state back to what it is before the first update.
    pub fn reset(&self, backend: &mut dyn Backend) -> Result<()> {
        self.state.iter().try_for_each(|(_, buffer)| backend.zero(buffer))
    }

    /// Uses up the gradients, leaving them zero. It does not wait for the device.
    pub fn update(
        &self,
        backend: &mut dyn Backend,
        weights: &Weights,
        update: Update,
    ) -> Result<()> {
        let grad_scale = self.clipping(update.grad_norm) / update.loss_scale;
        for Call { group, range, first_tensor, starts, state } in &self.calls {
            let arguments = Arguments {
                parameters: weights.values().slice(range.clone()),
                working: weights.working().map(|working| working.slice(range.clone())),
                grads: weights.sums().slice(range.clone()),
                state,
                scratch: &self.scratch,
                first_tensor,
                starts,
                grad_scale,
                weight_decay: if group.decays { self.spec.weight_decay } else { 0.0 },
                spec: &self.spec,
                update,
            };
            (group.rule.update)(backend, &arguments)?;
        }
        Ok(())
    }

    fn clipping(&self, grad_norm: f64) -> f64 {
        let margin = match self.spec.algorithm {
            // As in PyTorch's `clip_grad_norm_`.
            Algorithm::UniCoreAdam | Algorithm::AdamW | Algorithm::Muon => 1e-6,
            Algorithm::GoogleAdam | Algorithm::Lamb => 0.0,
        };
        let limit = self.spec.clip_norm;
        if limit > 0.0 { (limit / (grad_norm + margin)).min(1.0) } else { 1.0 }
    }
}
