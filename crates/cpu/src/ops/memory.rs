//! Zeroing and copying whole buffers.

use anyhow::bail;
use coord_compute::ops::{CopyValues, Narrow, Store, Zero};

use super::*;
use crate::groups::{add, run_len};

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

impl Kernel for CopyValues<'_> {
    fn run(self, _: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let (from, mut to) = (self.from.host_read::<f32>()?, self.to.host_write::<f32>()?);
        let len = run_len(from.len());
        let (runs, store) = (to.chunks_mut(len).zip(from.chunks(len)), self.store);
        threads.for_each(runs, |_, (to, from)| match store {
            Store::Overwrite => to.copy_from_slice(from),
            Store::Add => add(to, from),
        });
        Ok(())
    }
}
