//! A shuffle that is computed one element at a time, in either direction, and stores nothing.

use coord_job::random::derive;

const ROUNDS: u64 = 8;

/// Narrower halves would leave the orders of a few elements visibly uneven.
const MIN_HALF_BITS: u32 = 3;

/// A Feistel network over the smallest square power of two that holds `0..len`. A result outside
/// that range is fed in again until one lies inside.
#[derive(Clone, Copy)]
pub(crate) struct Permutation {
    key: u64,
    len: u64,
    half_bits: u32,
}

impl Permutation {
    pub fn new(key: u64, len: u64) -> Self {
        let bits = len.next_power_of_two().trailing_zeros();
        Self { key, len, half_bits: bits.div_ceil(2).max(MIN_HALF_BITS) }
    }

    /// The element that the shuffle puts at `place`.
    pub fn element_at(self, place: u64) -> u64 {
        self.walk(place, |halves| {
            (0..ROUNDS).fold(halves, |(high, low), round| (low, high ^ self.noise(round, low)))
        })
    }

    pub fn place_of(self, element: u64) -> u64 {
        self.walk(element, |halves| {
            (0..ROUNDS).rfold(halves, |(high, low), round| (low ^ self.noise(round, high), high))
        })
    }

    fn walk(self, mut value: u64, network: impl Fn((u64, u64)) -> (u64, u64)) -> u64 {
        assert!(value < self.len);
        loop {
            let (high, low) = network((value >> self.half_bits, value & self.half_mask()));
            value = high << self.half_bits | low;
            if value < self.len {
                return value;
            }
        }
    }

    fn noise(self, round: u64, half: u64) -> u64 {
        derive(self.key, half * ROUNDS + round) & self.half_mask()
    }

    fn half_mask(self) -> u64 {
        (1 << self.half_bits) - 1
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_two_directions_undo_each_other() {
        for len in [1, 2, 3, 63, 64, 65, 256, 1000] {
            let permutation = Permutation::new(len, len);
            assert!((0..len).all(|at| permutation.place_of(permutation.element_at(at)) == at));
        }
    }

    #[test]
    fn every_order_of_three_is_about_as_likely() {
        let mut counts = BTreeMap::new();
        for seed in 0..3000 {
            let permutation = Permutation::new(derive(0, seed), 3);
            *counts.entry([0, 1, 2].map(|place| permutation.element_at(place))).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|count| (420..580).contains(count)), "{counts:?}");
    }
}
