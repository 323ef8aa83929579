//! Zeroing whole buffers.

use anyhow::bail;
use coord_compute::ops::{Narrow, Zero};

use super::*;
use crate::groups::run_len;

impl Kernel for Zero<'_> {
    fn run(self, _: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let mut values = self.0.host_write::<f32>()?;
        threads.for_each(values.chunks_mut(run_len(self.0.len())), |_, run| run.fill(0.0));
        Ok(())
    }
}

impl Kernel for Narrow<'_> {
    fn run(self, _: impl Simd, _: &mut Threads, _: &mut Scratch) -> Result<()> {
        bail!("the CPU stores its activations in f32 only")
    }
}
