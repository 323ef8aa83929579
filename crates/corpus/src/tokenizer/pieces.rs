//! A map from pieces of words to ids. Short keys lie in the table, so a search follows no pointer.

use rustc_hash::FxHashMap;

/// A piece's bytes, with their number in the last.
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

fn short(piece: &str) -> Option<Short> {
    (piece.len() < size_of::<Short>()).then(|| {
        let bytes = piece.bytes().fold(0, |key, byte| key << 8 | u128::from(byte));
        (bytes as u32, (bytes >> 32) as u32, (bytes >> 64) as u32 | (piece.len() as u32) << 24)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn tells_apart_pieces_that_differ_in_length_or_in_any_byte() {
        let runs = (0..14).map(|length| "\0".repeat(length));
        let marked = (0..14).map(|length| format!("a{}", "\0".repeat(length)));
        let pieces: Vec<_> = runs.chain(marked).collect();
        let mut map = super::Pieces::default();
        assert!(pieces.iter().zip(0..).all(|(piece, id)| map.insert(piece, id).is_none()));
        assert!(pieces.iter().zip(0..).all(|(piece, id)| map.get(piece) == Some(id)));
    }
}
