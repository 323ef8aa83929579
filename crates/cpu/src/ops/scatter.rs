//! Adding rows to a table.

use coord_compute::ops::ScatterAddRows;

use super::*;
use crate::groups::add;
use crate::matrix::{Matrix, MatrixMut};

/// Rows may repeat in a scatter, so its threads take columns, this many at a time.
const SCATTER_COLUMNS: usize = 128;

impl Kernel for ScatterAddRows<'_> {
    fn run(self, _: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let input = self.input.host_read()?;
        let indices = &*self.indices.host_read::<u32>()?;
        let input = Matrix::new(&input, self.width);
        let mut table = self.table.host_write()?;
        let table = MatrixMut::new(&mut table, self.width);
        let width = if threads.threads() == 1 { self.width } else { SCATTER_COLUMNS };
        threads.for_each(table.column_blocks(width), |_, mut table| {
            let columns = table.columns();
            for (row, &index) in indices.iter().enumerate() {
                if Some(index) != self.padding {
                    add(table.row(index as usize), &input.row(row)[columns.clone()]);
                }
            }
        });
        Ok(())
    }
}
