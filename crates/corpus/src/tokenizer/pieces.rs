//! A map from pieces of words to ids. Short keys lie in the table, so a search follows no pointer.

use rustc_hash::FxHashMap;

/// A piece's bytes, some of them twice, with their number in the last.
type Short = (u32, u32, u32);

#[derive(Default)]
pub struct Pieces {
    short: FxHashMap<Short, u32>,
    long: FxHashMap<Box<str>, u32>,
}

impl Pieces {
    pub fn with_capacity(pieces: usize) -> Self {
        let mut map = Self::default();
        map.short.reserve(pieces);
        map
    }

    /// Returns the id that this one replaces.
    pub fn insert(&mut self, piece: &str, id: u32) -> Option<u32> {
        match short(piece) {
            Some(key) => self.short.insert(key, id),
            None => self.long.insert(piece.into(), id),
        }
    }

    pub fn get(&self, piece: &str) -> Option<u32> {
        match short(piece) {
            Some(key) => self.short.get(&key).copied(),
            None => self.long.get(piece).copied(),
        }
    }
}

/// Loads that overlap cover the bytes without a loop.
#[inline]
fn short(piece: &str) -> Option<Short> {
    let (bytes, length) = (piece.as_bytes(), piece.len());
    let word = |place: usize| u32::from_le_bytes(*bytes[place..].first_chunk().unwrap_or(&[0; 4]));
    let (first, second, third) = match length {
        0 => (0, 0, 0),
        1..4 => (u32::from_le_bytes([bytes[0], bytes[length / 2], bytes[length - 1], 0]), 0, 0),
        4..=8 => (word(0), word(length - 4), 0),
        9..12 => (word(0), word(4), word(length - 4) >> 8),
        _ => return None,
    };
    Some((first, second, third | (length as u32) << 24))
}

#[cfg(test)]
mod tests {
    #[test]
    fn tells_apart_pieces_that_differ_in_length_or_in_any_byte() {
        let runs = (0..14).map(|length| "\0".repeat(length));
        let marked = (0..14).flat_map(|length| {
            (0..=length).map(move |at| format!("{}a{}", "\0".repeat(at), "\0".repeat(length - at)))
        });
        let pieces: Vec<_> = runs.chain(marked).collect();
        let mut map = super::Pieces::default();
        assert!(pieces.iter().zip(0..).all(|(piece, id)| map.insert(piece, id).is_none()));
        assert!(pieces.iter().zip(0..).all(|(piece, id)| map.get(piece) == Some(id)));
    }
}
