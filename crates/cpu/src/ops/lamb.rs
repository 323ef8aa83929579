//! LAMB's update. Between its two passes, the gradients' memory holds the directions.

use coord_compute::ops::LambUpdate;

use super::adam::{absorb, direction};
use super::sum_of_squares::sum_run;
use super::*;
use crate::groups::{GROUPS, run_len};

impl Kernel for LambUpdate<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let adam = self.adam;
        let mut parameters = adam.parameters.host_write()?;
        let mut grads = adam.grads.host_write()?;
        let mut first = adam.first_moment.host_write()?;
        let mut second = adam.second_moment.host_write()?;
        let len = run_len(parameters.len());
        let mut squares = [[0.0; 2]; GROUPS];
        let moments = first.chunks_mut(len).zip(second.chunks_mut(len));
        let runs = parameters.chunks(len).zip(grads.chunks_mut(len)).zip(moments).zip(&mut squares);
        threads.for_each(runs, |_, (((p, grads), (m, v)), squares)| {
            *squares = simd.vectorize(
                #[inline(always)]
                move || direct_run(self, p, grads, m, v),
            );
        });
        let total = |which: usize| squares.iter().map(|squares| squares[which]).sum();
        let rate = self.rate(total(0), total(1));
        let runs = parameters.chunks_mut(len).zip(grads.chunks_mut(len));
        threads.for_each(runs, |_, (p, directions)| {
            p.iter_mut().zip(directions).for_each(|(p, u)| *p -= rate * std::mem::take(u));
        });
        Ok(())
    }
}

/// Returns the sums of the squares of the parameters and of the directions.
#[inline(always)]
fn direct_run(
    op: LambUpdate<'_>,
    p: &[f32],
    grads: &mut [f32],
    m: &mut [f32],
    v: &mut [f32],
) -> [f64; 2] {
    let LambUpdate { adam, corrections: [first, second] } = op;
    for (((p, grad), m), v) in p.iter().zip(&mut *grads).zip(m).zip(v) {
        absorb(adam, *grad, m, v);
        *grad = direction(adam, *p, *m / first, *v / second);
    }
    [sum_run(p), sum_run(grads)]
}
