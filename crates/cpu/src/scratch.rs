//! Memory that is reserved once and lent to operations.

use anyhow::{Result, ensure};
use coord_compute::pages;

use super::simd::LINE;

/// Starts on a cache line. Its pages take up memory only once they are written.
#[derive(Default)]
pub struct Scratch(Vec<f32>);

impl Scratch {
    pub fn bytes(len: usize) -> u64 {
        (len + LINE) as u64 * size_of::<f32>() as u64
    }

    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if self.0.len() != len + LINE {
            self.0 = pages::zeroed(len + LINE)?;
        }
        Ok(())
    }

    pub fn require(&self, operation: &str, len: usize) -> Result<()> {
        ensure!(len + LINE <= self.0.len(), "{operation}: the shape exceeds the reserved limits");
        Ok(())
    }

    pub fn get(&mut self) -> &mut [f32] {
        let skip = self.0.as_ptr().align_offset(LINE * size_of::<f32>());
        &mut self.0[skip..]
    }
}

/// The lengths of some buffers that lie one after another, each from the start of a cache line.
pub struct Layout<const N: usize>(pub [usize; N]);

impl<const N: usize> Layout<N> {
    pub fn len(&self) -> usize {
        self.0.iter().map(|len| len.next_multiple_of(LINE)).sum()
    }

    #[inline(always)]
    pub fn split(self, mut memory: &mut [f32]) -> [&mut [f32]; N] {
        self.0.map(|len| {
            let (first, rest) =
                std::mem::take(&mut memory).split_at_mut(len.next_multiple_of(LINE));
            memory = rest;
            first
        })
    }
}
