//! Looking up rows of a table.

use coord_compute::ops::{GatherRows, Store};

use super::*;
use crate::launch::warp_per_row;

impl Kernel for GatherRows<'_> {
    const SOURCE: &'static str = source!("gather.cu");

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let rows = self.indices.len();
        let table_rows = self.table.len() / self.width;
        let table = gpu.tensor(self.table)?;
        let output = gpu.tensor(self.output)?;
        launch!(gpu, c"gather_rows", warp_per_row(rows);
            table, table_rows, gpu.words(self.indices)?, output, rows, self.width,
            self.store == Store::Add, gpu.wide(self.width, &[Some(table), Some(output)]),
            gpu.fault.span())
    }
}
