//! Adam's update, in the arithmetic of `softfloat.wgsl`.

use coord_compute::Buffer;
use coord_compute::ops::AdamUpdate;

use super::*;
use crate::kernel::Bits;
use crate::kernels::{AdamDirection, Descend};

impl Run for AdamUpdate<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        find_direction(gpu, self, None)?;
        descend(gpu, self, None)
    }
}

/// Leaves the direction in the gradients.
pub fn find_direction(
    gpu: &mut Gpu,
    op: AdamUpdate<'_>,
    corrections: Option<[f32; 2]>,
) -> Result<()> {
    let buffers = [op.parameters, op.grads, op.first_moment, op.second_moment];
    let [first_correction, second_correction] = corrections.unwrap_or([1.0; 2]).map(Bits);
    gpu.in_windows(&buffers.map(Some), 1, |gpu, window| {
        let [parameters, grads, first_moment, second_moment] =
            &buffers.map(|it| it.slice(window.clone()));
        let call = AdamDirection {
            parameters,
            grads,
            first_moment,
            second_moment,
            len: window.len(),
            grad_scale: Bits(op.grad_scale),
            betas: [op.beta1, 1.0 - op.beta1, op.beta2, 1.0 - op.beta2].map(f32::to_bits),
            epsilon: Bits(op.epsilon),
            weight_decay: Bits(op.weight_decay),
            is_corrected: corrections.is_some(),
            first_correction,
            second_correction,
        };
        gpu.launch_update(call.len, call)
    })
}

/// `trust` is one `f32` that the learning rate is multiplied by.
pub fn descend(gpu: &mut Gpu, op: AdamUpdate<'_>, trust: Option<&Buffer>) -> Result<()> {
    gpu.in_windows(&[Some(op.parameters), Some(op.grads), op.working], 1, |gpu, window| {
        let part = |buffer: &Buffer| buffer.slice(window.clone());
        let working = op.working.map(part);
        let call = Descend {
            parameters: &part(op.parameters),
            grads: &part(op.grads),
            working: working.as_ref(),
            trust,
            orthogonal: None,
            len: window.len(),
            learning_rate: Bits(op.learning_rate),
            step_size: Bits(1.0),
            weight_decay: Bits(0.0),
        };
        gpu.launch_update(call.len, call)
    })
}
