//! The table of rotary position embeddings.

use coord_compute::ops::RotaryTable;

use super::*;

impl Kernel for RotaryTable<'_> {
    fn run(self, _: &CudaBackend) -> Result<()> {
        anyhow::bail!("TODO")
    }
}
