//! The gradient's norm.

use bytemuck::{cast_slice, cast_slice_mut};
use coord_compute::Buffer;
use coord_compute::ops::{CopyValues, Store, SumOfSquares, Summary};

use super::*;
use crate::scratch::take;
use crate::{squares, transfers};

impl Run for SumOfSquares<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        self.sum.set(summary(gpu, self.values, &self.values.prefix(0))?.sum_of_squares);
        Ok(())
    }
}

/// The totals are put behind the sum, so that one copy brings both.
pub fn summary(gpu: &mut Gpu, grads: &Buffer, totals: &Buffer) -> Result<Summary> {
    let both = take(&gpu.scratch()?.words, squares::WORDS + totals.len())?;
    squares::sum(gpu, grads, &both.prefix(squares::WORDS))?;
    let to = &both.slice(squares::WORDS..both.len());
    CopyValues { from: totals, to, store: Store::Overwrite }.run(gpu)?;
    let mut words = vec![0_u32; both.len()];
    transfers::download(gpu, &both, cast_slice_mut(&mut words))?;
    let (sum, totals) = words.split_at(squares::WORDS);
    Ok(Summary { sum_of_squares: squares::read(sum), totals: cast_slice(totals).to_vec() })
}
