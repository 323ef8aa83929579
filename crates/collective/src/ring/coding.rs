//! How numbers are written on a link, and what the receiver does with them.

use super::wide::widest;

/// The form of a number on a link. Both are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// All 32 bits, whatever they mean.
    Exact,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Add,
    Replace,
}

impl Format {
    pub fn bytes(self) -> usize {
        match self {
            Self::Exact => 4,
            Self::Bf16 => 2,
        }
    }

    /// Encodes as many `values` as fit, and returns how many. The sender's own become what the
    /// receiver will read, so that both go on with the same bits.
    pub fn encode(self, values: &mut [f32], buffer: &mut [u8]) -> usize {
        let count = values.len().min(buffer.len() / self.bytes());
        match self {
            Self::Exact => {
                buffer[..4 * count].copy_from_slice(bytemuck::cast_slice(&values[..count]))
            }
            Self::Bf16 => {
                for (value, bytes) in values.iter_mut().zip(buffer.as_chunks_mut().0) {
                    *value = round_to_bf16(*value);
                    *bytes = ((value.to_bits() >> 16) as u16).to_le_bytes();
                }
            }
        }
        count
    }

    /// Decodes whole numbers until either side ends, and returns how many.
    pub fn decode(self, bytes: &[u8], arrival: Arrival, values: &mut [f32]) -> usize {
        let widen = |&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
        match self {
            Self::Exact => {
                arrival.apply(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)), values);
            }
            Self::Bf16 => arrival.apply(bytes.as_chunks().0.iter().map(widen), values),
        }
        values.len().min(bytes.len() / self.bytes())
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "exact numbers are sent as they lie");

impl Arrival {
    pub fn apply(self, arrived: impl Iterator<Item = f32>, values: &mut [f32]) {
        let pairs = values.iter_mut().zip(arrived);
        widest(
            #[inline(always)]
            || match self {
                Self::Add => pairs.for_each(|(value, arrived)| *value = one_nan(*value + arrived)),
                Self::Replace => pairs.for_each(|(value, arrived)| *value = arrived),
            },
        );
    }
}

/// Two ranks may each compute a sum, and the bits of a NaN depend on the order and the processor.
fn one_nan(value: f32) -> f32 {
    if value.is_nan() { f32::NAN } else { value }
}

/// To the nearest, ties to even. It has no branches, so that it vectorizes.
fn round_to_bf16(value: f32) -> f32 {
    let bits = one_nan(value).to_bits();
    f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
}

#[test]
fn rounding_agrees_with_the_half_crate() {
    for high in 0..=0xffff {
        for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
            let value = f32::from_bits(high << 16 | low);
            let ours = round_to_bf16(value);
            let theirs = half::bf16::from_f32(value).to_f32();
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan());
        }
    }
}
