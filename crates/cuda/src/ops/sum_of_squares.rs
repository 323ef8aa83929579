//! The gradient's norm.

use coord_compute::Buffer;
use coord_compute::ops::SumOfSquares;
use coord_nvidia::Span;

use super::*;
use crate::launch::{FLAT_BLOCKS, WIDE, in_runs};

/// Enough for the fault word, each block's sum, and thousands of totals.
pub const SUMMARY_BYTES: usize = 64 << 10;

impl Kernel for SumOfSquares<'_> {
    const SOURCE: &'static str = source!("sum_of_squares.cu");

    fn scratch(_: &Sizing) -> Words {
        Words::of_sums(2 * FLAT_BLOCKS)
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let partial = start(gpu, self.values)?;
        let mut sums = vec![0; partial.bytes()];
        gpu.queue.read(partial, &mut sums)?;
        self.sum.set(add_up(&sums));
        Ok(())
    }
}

/// Queues the sum, and returns where an `f64` for each block will lie.
pub fn start(gpu: &Gpu, values: &Buffer) -> Result<Span> {
    let grid = in_runs(values.len(), FLAT_BLOCKS);
    let values = gpu.words(values)?;
    let partial = take(gpu.scratch()?.partial_sums, 2 * grid[0])?;
    let wide = gpu.wide(WIDE, &[Some(values)]);
    launch!(gpu, c"sum_of_squares", grid; values, values.len(), packs(wide), partial)?;
    Ok(partial)
}

pub fn add_up(partial_sums: &[u8]) -> f64 {
    partial_sums.as_chunks().0.iter().fold(0.0, |total, &sum| total + f64::from_ne_bytes(sum))
}
