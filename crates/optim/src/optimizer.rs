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
        let is_batched = backend.batches_products();
        let scratch = allocate_scratch(backend, spec.algorithm, model, is_batched)?;
        Self::with_scratch(backend, spec, model, scratch, is_batched)
    }

    /// One of several that take turns with the same `scratch`.
    pub fn with_scratch(
        backend: &mut dyn Backend,
        spec: &OptimizerSpec,
        model: &Layout,
        scratch: Option<Buffer>,
        is_batched: bool,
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
        let calls = spans(spec, model, is_batched).into_iter().map(call).collect();
        let scratch = scratch.unwrap_or_else(|| state[0].1.prefix(0));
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
        self.update_buffers(backend, weights.values(), weights.working(), weights.sums(), update)
    }

    /// Likewise, for buffers that are laid out as its model's.
    pub fn update_buffers(
        &self,
        backend: &mut dyn Backend,
        values: &Buffer,
        working: Option<&Buffer>,
        grads: &Buffer,
        update: Update,
    ) -> Result<()> {
        let grad_scale = self.clipping(update.grad_norm) / update.loss_scale;
        for Call { group, range, first_tensor, starts, state } in &self.calls {
            let arguments = Arguments {
                parameters: values.slice(range.clone()),
                working: working.map(|working| working.slice(range.clone())),
                grads: grads.slice(range.clone()),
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

/// `None` for an algorithm that needs none, since a card cannot allocate nothing.
pub fn allocate_scratch(
    backend: &mut dyn Backend,
    algorithm: Algorithm,
    model: &Layout,
    is_batched: bool,
) -> Result<Option<Buffer>> {
    let len = scratch_len(algorithm, model, is_batched);
    (len > 0).then(|| backend.allocate_as(backend.compute_type(), len)).transpose()
}
