//! One thread's buffers, which it keeps from text to text.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::cache::WordCache;

#[derive(Default)]
pub struct Scratch {
    pub cache: WordCache,
    pub word: String,
    pub merging: Merging,
}

/// A word whose bytes BPE is merging.
#[derive(Default)]
pub struct Merging {
    pub pieces: Vec<Piece>,
    /// Ranks of pairs, each with the place of its left piece.
    pub queue: BinaryHeap<Reverse<(u32, u32)>>,
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub id: u32,
    pub before: u32,
    pub after: u32,
}
