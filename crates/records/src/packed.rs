//! Decodes packed lists of integers, which are nearly all of a training record.

use anyhow::{Context, Result};

use crate::wire::take_varint;

/// The bytes that are searched for the ends of numbers at once.
const WINDOW: usize = u64::BITS as usize;
/// A number is loaded as four bytes, wherever in the window it starts.
type Window = [u8; WINDOW + 4];

pub trait Integer: From<u32> + TryFrom<i64> {
    fn from_varint(varint: u64) -> Result<Self> {
        Self::try_from(varint as i64)
            .ok()
            .with_context(|| format!("{} is out of range", varint as i64))
    }
}

impl Integer for i64 {}
impl Integer for u32 {}

/// Appends the numbers of `packed`.
pub fn unpack<T: Integer>(mut packed: &[u8], values: &mut Vec<T>) -> Result<()> {
    values.reserve(packed.len());
    while !packed.is_ascii() {
        let taken = match packed.first_chunk() {
            Some(window) => unpack_short(window, values),
            None => {
                let mut window = [0x80; size_of::<Window>()];
                window[..packed.len()].copy_from_slice(packed);
                unpack_short(&window, values)
            }
        };
        packed = &packed[taken..];
        if taken == 0 {
            values.push(T::from_varint(take_varint(&mut packed)?)?);
        }
    }
    values.extend(packed.iter().map(|&byte| T::from(byte.into())));
    Ok(())
}

/// Appends the numbers that end within the window, up to the first with more than three bytes,
/// which no token id has. Returns their bytes. Lengths cannot be predicted, so nothing branches on
/// them.
fn unpack_short<T: Integer>(window: &Window, values: &mut Vec<T>) -> usize {
    let eights = window.as_chunks().0.iter().map(|&eight| u64::from_le_bytes(eight));
    // The product gathers the top bits of eight bytes in its own top byte.
    let tops = |eight: u64| (eight & 0x8080_8080_8080_8080).wrapping_mul(0x2_0408_1020_4081) >> 56;
    let goes_on = eights.rfold(0, |later, eight| later << 8 | tops(eight));
    let too_long = goes_on & goes_on >> 1 & goes_on >> 2;
    let (mut ends, mut start) = (!goes_on & (too_long ^ too_long.wrapping_sub(1)), 0);
    let (mut words, mut count) = ([0; WINDOW], 0);
    while ends != 0 {
        words[count % WINDOW] =
            u32::from_le_bytes(std::array::from_fn(|at| window[start % WINDOW + at]));
        (start, ends, count) = (ends.trailing_zeros() as usize + 1, ends & (ends - 1), count + 1);
    }
    // A loop of its own, so that it vectorizes.
    values.extend(words[..count].iter().map(|word| {
        let last = !word & 0x80_8080;
        let digits = word & (last ^ last.wrapping_sub(1));
        T::from(digits & 0x7f | digits >> 1 & 0x3f80 | digits >> 2 & 0x1f_c000)
    }));
    start
}

#[test]
fn a_packed_list_reads_as_its_numbers_do_one_by_one() {
    let endings = (0..13).flat_map(|len| [0, 1, 0x7f, 0x80].map(|last| (len, last)));
    for (lead, (len, last)) in (0..24).flat_map(|lead| endings.clone().map(move |it| (lead, it))) {
        let packed = [
            &[0x85, 3, 9, 0xff, 0xfe, 0x7f].repeat(lead)[..],
            &vec![0xc3; len],
            &[last, 5][..1 + lead % 2],
        ]
        .concat();
        let (mut rest, mut values) = (&packed[..], Vec::new());
        let next = || (!rest.is_empty()).then(|| take_varint(&mut rest).ok().map(|it| it as i64));
        let expected: Option<Vec<_>> = std::iter::from_fn(next).collect();
        assert_eq!(unpack::<i64>(&packed, &mut values).ok().map(|()| values), expected);
    }
}
