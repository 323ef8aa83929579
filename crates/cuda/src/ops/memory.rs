//! Zeroing and rounding whole buffers.

use coord_compute::ops::{Narrow, Zero};

use super::*;
use crate::launch::flat;

impl Kernel for Zero<'_> {
    fn run(self, gpu: &CudaBackend) -> Result<()> {
        gpu.stream.zero(gpu.span(self.0)?)
    }
}

impl Kernel for Narrow<'_> {
    const SOURCE: &'static str = source!("memory.cu");

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let Self { from, to } = self;
        let len = from.len();
        launch!(gpu, c"narrow_values", flat(len); gpu.words(from)?, gpu.tensor(to)?, len)
    }
}
