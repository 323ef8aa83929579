//! LAMB's update.

use coord_compute::ops::LambUpdate;

use super::adam::Spans;
use super::*;
use crate::launch::{FLAT_BLOCKS, in_runs};

/// Every block of LAMB's second pass reads the sums of all blocks of the first.
const LAMB_BLOCKS: usize = FLAT_BLOCKS / 2;

impl Kernel for LambUpdate<'_> {
    const SOURCE: &'static str = source!("lamb.cu");

    fn scratch(_: &Sizing) -> Words {
        Words::of_sums(4 * LAMB_BLOCKS)
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let LambUpdate { adam, corrections: [first, second] } = self;
        let Spans { parameters, grads, m, v, working, wide } = Spans::of(gpu, adam)?;
        let len = parameters.len();
        let grid = in_runs(len, LAMB_BLOCKS);
        let partial = take(gpu.scratch()?.partial_sums, 4 * grid[0])?;
        launch!(gpu, c"lamb_direct", grid;
            parameters, updated(grads), updated(m), updated(v), len, packs(wide),
            adam.grad_scale, adam.beta1, adam.beta2, adam.epsilon, adam.weight_decay,
            first, second, partial)?;
        launch!(gpu, c"lamb_descend", grid;
            updated(parameters), updated(grads), working, len, packs(wide), adam.learning_rate, partial)
    }
}
