//! Dropout on its own.

use coord_compute::ops::ApplyDropout;

use super::*;
use crate::launch::warp_per_row;

impl Kernel for ApplyDropout<'_> {
    const SOURCE: &'static str = source!("dropout.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let Self { width, values, dropout } = self;
        let rows = values.len() / width;
        let values = gpu.tensor(values)?;
        launch!(gpu, c"dropout_rows", warp_per_row(rows);
            updated(values), rows, width, gpu.masks(Some(dropout))?,
            packs(gpu.wide(width, &[Some(values)])))
    }
}
