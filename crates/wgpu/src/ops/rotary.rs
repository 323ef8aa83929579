//! The table of rotary position embeddings.

use coord_compute::ops::RotaryTable;

use super::*;
use crate::kernels::Rotary;

impl Run for RotaryTable<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let Self { frequencies, scale, positions, table } = self;
        let (len, pairs) = (table.len() / 2, frequencies.len());
        gpu.launch_threads(len, Rotary { frequencies, positions, table, len, pairs, scale })
    }
}
