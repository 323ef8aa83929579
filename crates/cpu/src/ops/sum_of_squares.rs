//! The gradient's norm. Nothing here depends on the width of a vector, so replicas get the same
//! bits on any instruction set.

use coord_compute::ops::SumOfSquares;

use super::*;
use crate::groups::{GROUPS, run_len};
use crate::simd::LINE;

impl Kernel for SumOfSquares<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let values = self.values.host_read::<f32>()?;
        let mut sums = [0.0; GROUPS];
        threads.for_each(values.chunks(run_len(values.len())).zip(&mut sums), |_, (run, sum)| {
            *sum = simd.vectorize(
                #[inline(always)]
                move || sum_run(run),
            );
        });
        self.sum.set(sums.iter().sum());
        Ok(())
    }
}

#[inline(always)]
pub fn sum_run(values: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value) * f64::from(value);
    let (lines, rest) = values.as_chunks::<LINE>();
    let mut sums = [0.0; LINE];
    for line in lines {
        for lane in 0..LINE {
            sums[lane] += square(line[lane]);
        }
    }
    sums.into_iter().chain(rest.iter().copied().map(square)).sum()
}
