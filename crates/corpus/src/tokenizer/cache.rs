//! The ids of recent short words. Most words are frequent ones, and here they cost one cache line.

const SLOT_BITS: u32 = 16;
const MAX_IDS: usize = 3;

/// A word's bytes, with their number in the last; all zero in a slot that is free.
type Key = u128;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Slot {
    key: Key,
    ids: [u32; MAX_IDS],
    count: u32,
}

pub struct WordCache(Vec<Slot>);

impl Default for WordCache {
    fn default() -> Self {
        Self(vec![Slot::default(); 1 << SLOT_BITS])
    }
}

impl WordCache {
    /// Starts to fetch what [`push`](Self::push) will look at for this word.
    #[inline]
    pub fn prefetch(&self, text: &[u8], length: usize) {
        if let Some(key) = key_of(text, length) {
            coord_records::prefetch(std::slice::from_ref(&self.0[slot_of(key)].count));
        }
    }

    /// Appends the ids of `text[..length]`, which is not empty, as `tokenize` does if it must.
    #[inline]
    pub fn push(
        &mut self,
        text: &[u8],
        length: usize,
        ids: &mut Vec<u32>,
        tokenize: impl FnOnce(&mut Vec<u32>),
    ) {
        let Some(key) = key_of(text, length) else { return tokenize(ids) };
        let (slot, start) = (&mut self.0[slot_of(key)], ids.len());
        if slot.key == key {
            // A copy of fixed size needs no branch.
            ids.extend_from_slice(&slot.ids);
            return ids.truncate(start + slot.count as usize);
        }
        tokenize(ids);
        if let Some(place) = slot.ids.get_mut(..ids.len() - start) {
            place.copy_from_slice(&ids[start..]);
            (slot.key, slot.count) = (key, place.len() as u32);
        }
    }
}

#[inline]
fn slot_of(key: Key) -> usize {
    let folded = key as u64 ^ ((key >> 64) as u64).rotate_left(29);
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
}

#[inline]
fn key_of(text: &[u8], length: usize) -> Option<Key> {
    (length < size_of::<Key>())
        .then(|| first_bytes(text) & ((1 << (8 * length)) - 1) | (length as Key) << 120)
}

/// The first 16 bytes, padded with zeros.
#[inline]
fn first_bytes(text: &[u8]) -> u128 {
    u128::from_le_bytes(text.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 16];
        padded[..text.len()].copy_from_slice(text);
        padded
    }))
}

/// Where the first space or line break is, or else the end. Short words are measured without a branch.
#[inline]
pub fn first_space(text: &[u8]) -> usize {
    const ONES: u128 = u128::MAX / 255;
    let bytes = first_bytes(text);
    let find = |byte: u8| {
        let others = bytes ^ (ONES * u128::from(byte));
        others.wrapping_sub(ONES) & !others & (ONES << 7)
    };
    match find(b' ') | find(b'\n') {
        0 => memchr::memchr2(b' ', b'\n', text).unwrap_or(text.len()),
        spaces => spaces.trailing_zeros() as usize / 8,
    }
}
