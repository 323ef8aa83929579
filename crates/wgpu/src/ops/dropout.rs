//! Dropout on its own.

use coord_compute::ops::ApplyDropout;

use super::*;
use crate::kernel::masks;
use crate::kernels::Dropping;

impl Run for ApplyDropout<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let Self { width, values, dropout } = self;
        let call =
            Dropping { values, origins: dropout.origins, width, masks: masks(Some(dropout)) };
        gpu.launch_groups(values.len() / width, call)
    }
}
