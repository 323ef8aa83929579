//! Looking up rows of a table.

use coord_compute::ops::{GatherRows, Store};

use super::*;
use crate::launch::warp_per_row;

impl Kernel for GatherRows<'_> {
    const SOURCE: &'static str = source!("gather.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let rows = self.indices.len();
        let table_rows = self.table.len() / self.width;
        let table = gpu.tensor(self.table)?;
        let output = gpu.tensor(self.output)?;
        let adds = self.store == Store::Add;
        launch!(gpu, c"gather_rows", warp_per_row(rows);
            moving(table.bytes().min(output.bytes()), table), table_rows, gpu.words(self.indices)?,
            if adds { updated(output) } else { output.into() }, rows, self.width, adds,
            packs(gpu.wide(self.width, &[Some(table), Some(output)])), gpu.fault)
    }
}
