//! A quick test of whether a record is like those before it, which spares decoding nearly all.
//!
//! It knows only the usual encoding, and numbers below 2²¹. A record that it does not vouch for is
//! decoded in full.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use coord_job::{FeatureKind, FeatureSummary};

use crate::example::field_of;
use crate::wire::{only_short_field, split_short_field};

const LANES: usize = 32;
/// How many bytes before its last are looked at to see a whole number, and that it is whole.
const BEHIND: usize = 3;
const CONTINUES: u8 = 0x80;
const LARGEST: i64 = (1 << 21) - 1;

#[derive(Default)]
pub struct Familiar {
    /// In the order of the last record, which is usually that of the next.
    features: Vec<(Box<[u8]>, FeatureSummary)>,
    padded: Vec<u8>,
}

impl Familiar {
    pub fn learn(&mut self, features: &BTreeMap<String, FeatureSummary>) {
        self.features.clear();
        self.features.extend(features.iter().map(|(name, range)| (name.as_bytes().into(), *range)));
    }

    /// True only if the record is well formed, and holds just the known features in their ranges.
    pub fn vouches_for(&mut self, payload: &[u8]) -> bool {
        self.check(payload).is_some()
    }

    fn check(&mut self, payload: &[u8]) -> Option<()> {
        let mut entries = only_short_field(payload, 1)?;
        for place in 0..self.features.len() {
            let entry;
            (entry, entries) = split_short_field(entries, 1)?;
            let (name, after_name) = split_short_field(entry, 1)?;
            let found = self.features[place..].iter().position(|known| is_same(&known.0, name))?;
            if found > 0 {
                self.features.swap(place, place + found);
            }
            let range = &self.features[place].1;
            let list = only_short_field(only_short_field(after_name, 2)?, field_of(range.kind))?;
            let packed = if list.is_empty() { list } else { only_short_field(list, 1)? };
            let length = match range.kind {
                FeatureKind::Int64 => count_in_range(packed, range, &mut self.padded)?,
                FeatureKind::Float if packed.len() % 4 == 0 => packed.len() / 4,
                FeatureKind::Float => return None,
                FeatureKind::Bytes => usize::from(!list.is_empty()),
            };
            (range.min_length..=range.max_length).contains(&(length as u64)).then_some(())?;
        }
        (entries.is_empty() && !self.features.is_empty()).then_some(())
    }
}

/// Names are too short to be worth a call to the C library.
#[inline]
fn is_same(known: &[u8], name: &[u8]) -> bool {
    match name.len() {
        _ if known.len() != name.len() => false,
        8..=16 => {
            known.first_chunk::<8>() == name.first_chunk()
                && known.last_chunk::<8>() == name.last_chunk()
        }
        17..=32 => {
            known.first_chunk::<16>() == name.first_chunk()
                && known.last_chunk::<16>() == name.last_chunk()
        }
        _ => known == name,
    }
}

/// The number of varints in `packed`, if all lie in `range`.
fn count_in_range(packed: &[u8], range: &FeatureSummary, padded: &mut Vec<u8>) -> Option<usize> {
    let Some(&last) = packed.last() else { return Some(0) };
    if last >= CONTINUES || range.min_value > LARGEST || range.max_value < 0 {
        return None;
    }
    if range.max_value < i64::from(CONTINUES) {
        let low = range.min_value.max(0) as u8;
        let high = range.max_value as u8;
        let farthest = packed.iter().fold(0, |most, &byte| byte.wrapping_sub(low).max(most));
        return (low <= high && farthest <= high - low).then_some(packed.len());
    }
    // Bytes that continue end no number, so they pad the last vector without counting.
    padded.clear();
    padded.extend_from_slice(&[0; BEHIND]);
    padded.extend_from_slice(packed);
    padded.extend_from_slice(&[CONTINUES; LANES - 1]);
    let low = digits(range.min_value);
    let high = digits(range.max_value);
    let mut count = 0;
    // A lane's count is a byte.
    for start in (0..packed.len()).step_by(255 * LANES) {
        let end = padded.len().min(start + 255 * LANES + BEHIND);
        count += count_widest(&padded[start..end], low, high)?;
    }
    Some(count)
}

/// The three 7-bit digits of a bound, highest first.
fn digits(bound: i64) -> [i8; 3] {
    let digit = |shift: u32| (bound.clamp(0, LARGEST) >> shift & 0x7f) as i8;
    [digit(14), digit(7), digit(0)]
}

/// [`count_run`], with the widest vectors that the processor has.
fn count_widest(bytes: &[u8], low: [i8; 3], high: [i8; 3]) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(bytes: &[u8], low: [i8; 3], high: [i8; 3]) -> Option<usize> {
            count_run(bytes, low, high)
        }
        // SAFETY: the processor has AVX2, which is all that the function asks.
        return unsafe { with_avx2(bytes, low, high) };
    }
    count_run(bytes, low, high)
}

/// Looks at each byte as the possible end of a number. It has no branches, so that it vectorizes.
#[inline(always)]
fn count_run(mut bytes: &[u8], low: [i8; 3], high: [i8; 3]) -> Option<usize> {
    let exceeds = |a: [i8; 3], b: [i8; 3]| {
        (a[0] > b[0]) | (a[0] == b[0]) & ((a[1] > b[1]) | (a[1] == b[1]) & (a[2] > b[2]))
    };
    let (mut counts, mut faults) = ([0u8; LANES], [0u8; LANES]);
    while let Some(window) = bytes.first_chunk::<{ LANES + BEHIND }>() {
        for lane in 0..LANES {
            let back = |steps: usize| window[lane + BEHIND - steps] as i8;
            let ends = back(0) >= 0;
            let has_two = back(1) < 0;
            let has_three = has_two & (back(2) < 0);
            let pick = |of_three: i8, of_two: i8, of_one: i8| {
                let shorter = if has_two { of_two } else { of_one };
                (if has_three { of_three } else { shorter }) & 0x7f
            };
            let number =
                [pick(back(0), 0, 0), pick(back(1), back(0), 0), pick(back(2), back(1), back(0))];
            let is_long = has_three & (back(3) < 0);
            faults[lane] |=
                u8::from(ends & (is_long | exceeds(number, high) | exceeds(low, number)));
            counts[lane] += u8::from(ends);
        }
        bytes = &bytes[LANES..];
    }
    (faults == [0; LANES]).then(|| counts.iter().map(|&count| usize::from(count)).sum())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::wire::put_varint;

    fn number() -> impl Strategy<Value = i64> {
        prop_oneof![0..130i64, 16_380..16_390i64, 0..LARGEST, LARGEST - 2..LARGEST + 3, -2..0i64]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

        #[test]
        fn agrees_with_comparing_each_number(
            values in prop::collection::vec(number(), 1..5),
            repeats in prop_oneof![1..12usize, Just(1500)],
            slack in [-1..2i64, -1..2i64],
        ) {
            let mut packed = Vec::new();
            values.iter().for_each(|&value| put_varint(&mut packed, value as u64));
            let min_value = values.iter().min().unwrap() - slack[0];
            let max_value = values.iter().max().unwrap() + slack[1];
            let kind = FeatureKind::Int64;
            let range = FeatureSummary { kind, min_length: 0, max_length: 0, min_value, max_value };
            let fits = |value: &i64| (min_value.max(0)..=max_value.min(LARGEST)).contains(value);
            prop_assert_eq!(
                count_in_range(&packed.repeat(repeats), &range, &mut Vec::new()),
                values.iter().all(fits).then_some(values.len() * repeats)
            );
        }
    }
}
