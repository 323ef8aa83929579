//! The table of rotary position embeddings.

use coord_compute::ops::RotaryTable;

use super::*;
use crate::groups::group_height;

/// A sine and a cosine take about as long as this many elements of a plain loop.
const COST: usize = 16;

impl Kernel for RotaryTable<'_> {
    fn run(self, _: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let frequencies = &*self.frequencies.host_read::<f32>()?;
        let positions = self.positions.host_read::<u32>()?;
        let mut table = self.table.host_write::<f32>()?;
        let width = 2 * frequencies.len();
        let height = group_height(positions.len(), COST * width);
        let groups = table.chunks_mut(height * width).zip(positions.chunks(height));
        threads.for_each(groups, |_, (rows, positions)| {
            for (row, &position) in rows.chunks_exact_mut(width).zip(positions) {
                let (cosines, sines) = row.split_at_mut(frequencies.len());
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sine, cosine) = libm::sincosf(position as f32 * frequency);
                    cosines[pair] = self.scale * cosine;
                    sines[pair] = self.scale * sine;
                }
            }
        });
        Ok(())
    }
}
