//! Dropout on its own.

use coord_compute::ops::ApplyDropout;

use super::*;
use crate::groups::group_height;
use crate::mask::Masks;
use crate::matrix::MatrixMut;

impl Kernel for ApplyDropout<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let Self { width, values, dropout } = self;
        let height = group_height(values.len() / width, width);
        let mut values = values.host_write()?;
        let origins = dropout.origins.host_read()?;
        let masks = &Masks::new(Some(dropout), Some(&origins));
        threads.for_each(MatrixMut::new(&mut values, width).row_blocks(height), |_, mut group| {
            simd.vectorize(
                #[inline(always)]
                move || {
                    for (index, row) in group.rows().enumerate() {
                        masks.row(row, 0).apply(group.row(index), 1.0);
                    }
                },
            );
        });
        Ok(())
    }
}
