//! Zeroing, rounding and copying whole buffers.

use coord_compute::ops::{CopyValues, Narrow, Store, Zero};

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

impl Kernel for CopyValues<'_> {
    fn run(self, gpu: &Gpu) -> Result<()> {
        let (from, to, len) = (gpu.words(self.from)?, gpu.words(self.to)?, self.from.len());
        match self.store {
            Store::Overwrite => launch!(gpu, c"copy_values", flat(len); from, to, len),
            Store::Add => launch!(gpu, c"add_values", flat(len); from, updated(to), len),
        }
    }
}
