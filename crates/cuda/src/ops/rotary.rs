//! The table of rotary position embeddings.

use coord_compute::ops::RotaryTable;

use super::*;
use crate::launch::warp_per_row;

impl Kernel for RotaryTable<'_> {
    const SOURCE: &'static str = source!("rotary.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let rows = self.positions.len();
        launch!(gpu, c"rotary_table", warp_per_row(rows);
            gpu.words(self.frequencies)?, gpu.words(self.positions)?, gpu.words(self.table)?, rows,
            self.frequencies.len(), self.scale)
    }
}
