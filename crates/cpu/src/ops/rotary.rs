//! The table of rotary position embeddings.

use coord_compute::ops::RotaryTable;

use super::*;

impl Kernel for RotaryTable<'_> {
    fn run(self, _: impl Simd, _: &mut Threads, _: &mut Scratch) -> Result<()> {
        anyhow::bail!("TODO")
    }
}
