//! Dropout masks, the same on every backend. A mask depends on the element's batch slot and place
//! in its record, never on the rank or micro-batch that computes it, and is never stored.

use coord_job::random::derive;

use crate::Buffer;

#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    /// The share of elements dropped, above 0 and below 1.
    pub rate: f32,
    /// Derived from the seed, the step and the place in the model.
    pub key: u64,
    /// `u32 [rows, 2]`: each row's slot in the global batch and position in its record.
    pub origins: &'a Buffer,
}

impl Dropout<'_> {
    /// An element is kept when its random bits are at least this.
    #[inline]
    pub fn threshold(&self) -> u32 {
        (f64::from(self.rate) * 4_294_967_296.0) as u32
    }

    /// What kept elements are multiplied by.
    #[inline]
    pub fn scale(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }

    /// The mask of one row. `head` is 0 outside attention.
    #[inline]
    pub fn row(&self, slot: u32, position: u32, head: u32) -> RowMask {
        let key =
            derive(derive(self.key, slot.into()), u64::from(head) << 32 | u64::from(position));
        RowMask { low: key as u32, high: (key >> 32) as u32 }
    }
}

#[derive(Clone, Copy)]
pub struct RowMask {
    pub low: u32,
    pub high: u32,
}

impl RowMask {
    /// The random bits of a column: in attention, of a key's index within its sequence.
    /// Only 32-bit operations are used, so that a loop over columns vectorises.
    #[inline(always)]
    pub fn bits(self, column: u32) -> u32 {
        let mut bits = column.wrapping_mul(0x9e37_79b9).wrapping_add(self.low);
        bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d) ^ self.high;
        bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
        bits ^ (bits >> 16)
    }
}
