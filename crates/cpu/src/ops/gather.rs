//! Looking up rows of a table.

use coord_compute::ops::{GatherRows, Store};

use super::*;
use crate::groups::{add, group_height};
use crate::matrix::Matrix;

impl Kernel for GatherRows<'_> {
    fn run(self, _: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let height = group_height(self.indices.len(), self.width);
        let table = self.table.host_read()?;
        let indices = self.indices.host_read::<u32>()?;
        let table = Matrix::new(&table, self.width);
        let mut output = self.output.host_write::<f32>()?;
        let groups = output.chunks_mut(height * self.width).zip(indices.chunks(height));
        threads.for_each(groups, |_, (output, indices)| {
            for (row, &index) in output.chunks_exact_mut(self.width).zip(indices) {
                match self.store {
                    Store::Overwrite => row.copy_from_slice(table.row(index as usize)),
                    Store::Add => add(row, table.row(index as usize)),
                }
            }
        });
        Ok(())
    }
}
