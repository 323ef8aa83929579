//! Zeroing and rounding whole buffers.

use coord_compute::ops::{Narrow, Zero};

use super::*;
use crate::launch::flat;

impl Kernel for Zero<'_> {
    fn run(self, gpu: &Gpu) -> Result<()> {
        gpu.queue.zero(gpu.span(self.0)?)
    }
}

impl Kernel for Narrow<'_> {
    const SOURCE: &'static str = source!("memory.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let len = self.from.len();
        launch!(gpu, c"narrow_values", flat(len); gpu.words(self.from)?, gpu.tensor(self.to)?, len)
    }
}
