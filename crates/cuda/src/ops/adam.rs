//! Adam's update.

use coord_compute::ops::AdamUpdate;
use coord_nvidia::Span;

use super::*;
use crate::launch::{FLAT_BLOCKS, WIDE, in_runs};

/// The buffers of an update, on the device.
pub struct Spans {
    pub parameters: Span,
    pub grads: Span,
    pub m: Span,
    pub v: Span,
    pub working: Option<Span>,
    pub wide: bool,
}

impl Spans {
    pub fn of(gpu: &Gpu, op: AdamUpdate<'_>) -> Result<Self> {
        let parameters = gpu.span(op.parameters)?;
        let grads = gpu.span(op.grads)?;
        let m = gpu.span(op.first_moment)?;
        let v = gpu.span(op.second_moment)?;
        let working = gpu.optional_tensor(op.working)?;
        let wide = gpu.wide(WIDE, &[Some(parameters), Some(grads), Some(m), Some(v), working]);
        Ok(Self { parameters, grads, m, v, working, wide })
    }
}

impl Kernel for AdamUpdate<'_> {
    const SOURCE: &'static str = source!("adam.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let Spans { parameters, grads, m, v, working, wide } = Spans::of(gpu, self)?;
        launch!(gpu, c"adam_update", in_runs(parameters.len(), FLAT_BLOCKS);
            updated(parameters), updated(grads), updated(m), updated(v), working, parameters.len(),
            packs(wide), self.grad_scale, self.beta1, self.beta2, self.epsilon,
            self.weight_decay, self.learning_rate)
    }
}
