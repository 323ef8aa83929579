//! Zeroing, rounding and copying whole buffers.

use coord_compute::ops::{CopyValues, Narrow, Store, Zero};

use super::*;
use crate::kernels::CopyOrRound;
use crate::transfers;

impl Run for Zero<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        transfers::zero(gpu, self.0)
    }
}

impl Run for Narrow<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        CopyValues { from: self.from, to: self.to, store: Store::Overwrite }.run(gpu)
    }
}

impl Run for CopyValues<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        gpu.in_windows(&[Some(self.from), Some(self.to)], 1, |gpu, window| {
            let [input, output] = &[self.from, self.to].map(|it| it.slice(window.clone()));
            let len = window.len();
            gpu.launch_threads(len, CopyOrRound { input, output, len, adds: self.store })
        })
    }
}
