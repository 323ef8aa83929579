//! Adam's update. Nothing here is fused, so replicas get the same bits on any instruction set.

use coord_compute::ops::AdamUpdate;

use super::*;
use crate::groups::run_len;

impl Kernel for AdamUpdate<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let mut parameters = self.parameters.host_write()?;
        let mut grads = self.grads.host_write()?;
        let mut first = self.first_moment.host_write()?;
        let mut second = self.second_moment.host_write()?;
        let len = run_len(parameters.len());
        let moments = first.chunks_mut(len).zip(second.chunks_mut(len));
        let runs = parameters.chunks_mut(len).zip(grads.chunks_mut(len)).zip(moments);
        threads.for_each(runs, |_, ((p, grads), (m, v))| {
            simd.vectorize(
                #[inline(always)]
                move || update_run(self, p, grads, m, v),
            );
        });
        Ok(())
    }
}

#[inline(always)]
fn update_run(op: AdamUpdate<'_>, p: &mut [f32], grads: &mut [f32], m: &mut [f32], v: &mut [f32]) {
    for (((p, grad), m), v) in p.iter_mut().zip(grads).zip(m).zip(v) {
        absorb(op, std::mem::take(grad), m, v);
        *p -= op.learning_rate * direction(op, *p, *m, *v);
    }
}

#[inline(always)]
pub fn absorb(op: AdamUpdate<'_>, grad: f32, m: &mut f32, v: &mut f32) {
    let g = grad * op.grad_scale;
    *m = op.beta1 * *m + (1.0 - op.beta1) * g;
    *v = op.beta2 * *v + (1.0 - op.beta2) * (g * g);
}

#[inline(always)]
pub fn direction(op: AdamUpdate<'_>, p: f32, m: f32, v: f32) -> f32 {
    m / (v.sqrt() + op.epsilon) + op.weight_decay * p
}
