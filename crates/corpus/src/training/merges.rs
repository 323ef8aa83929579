//! Grows a vocabulary by joining the most frequent pair of neighbouring pieces, again and again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};

type Pair = [u32; 2];
/// The token that two pieces make, if they may be joined.
type Join = fn(&str, &str) -> Option<String>;

#[derive(Default)]
struct Occurrences {
    count: u64,
    /// The words that hold the pair or once did, perhaps repeated.
    words: Vec<u32>,
}

pub struct Merger {
    join: Join,
    tokens: Vec<String>,
    ids: FxHashMap<String, u32>,
    /// Each word's pieces, and how often it occurs.
    words: Vec<(Vec<u32>, u64)>,
    pairs: FxHashMap<Pair, Occurrences>,
    /// Ties go to the lowest ids, so the order of `words` does not matter. A count here may be
    /// too high, and is put right when it comes to the top.
    queue: BinaryHeap<(u64, Reverse<Pair>)>,
}

impl Merger {
    pub fn new(tokens: Vec<String>, words: Vec<(Vec<u32>, u64)>, join: Join) -> Self {
        let mut pairs = FxHashMap::<Pair, Occurrences>::default();
        for (index, (pieces, count)) in (0..).zip(&words) {
            for &pair in pieces.array_windows() {
                pairs.entry(pair).or_default().add(index, *count);
            }
        }
        let queue = pairs.iter().map(|(&pair, found)| (found.count, Reverse(pair))).collect();
        Self { ids: tokens.iter().cloned().zip(0..).collect(), join, tokens, words, pairs, queue }
    }

    /// Returns the tokens, and the pairs that were joined, in order.
    pub fn grow_to(mut self, size: usize) -> (Vec<String>, Vec<Pair>) {
        let mut merges = Vec::new();
        while self.tokens.len() < size
            && let Some((queued, Reverse(pair))) = self.queue.pop()
        {
            match self.pairs[&pair].count {
                0 => {}
                count if count == queued => merges.extend(self.merge(pair).map(|()| pair)),
                count => self.queue.push((count, Reverse(pair))),
            }
        }
        // A pair comes back if one of its tokens is later made in another way.
        let mut seen = FxHashSet::default();
        merges.retain(|&pair| seen.insert(pair));
        (self.tokens, merges)
    }

    fn merge(&mut self, pair: Pair) -> Option<()> {
        let merged = self.id_of_merged(pair)?;
        let mut grown = Vec::new();
        for word in std::mem::take(&mut self.pairs.entry(pair).or_default().words) {
            self.merge_in_word(word, pair, merged, &mut grown);
        }
        grown.sort_unstable();
        grown.dedup();
        self.queue.extend(grown.into_iter().map(|pair| (self.pairs[&pair].count, Reverse(pair))));
        Some(())
    }

    fn id_of_merged(&mut self, [left, right]: Pair) -> Option<u32> {
        let token = (self.join)(&self.tokens[left as usize], &self.tokens[right as usize])?;
        Some(*self.ids.entry(token).or_insert_with_key(|token| {
            self.tokens.push(token.clone());
            self.tokens.len() as u32 - 1
        }))
    }

    fn merge_in_word(&mut self, word: u32, pair: Pair, merged: u32, grown: &mut Vec<Pair>) {
        let (pieces, count) = &mut self.words[word as usize];
        while let Some(place) = pieces.array_windows().position(|&found| found == pair) {
            let before = place.saturating_sub(1);
            for &lost in pieces[before..pieces.len().min(place + 3)].array_windows() {
                self.pairs.entry(lost).or_default().count -= *count;
            }
            pieces.remove(place);
            pieces[place] = merged;
            for &gained in pieces[before..pieces.len().min(place + 2)].array_windows() {
                self.pairs.entry(gained).or_default().add(word, *count);
                grown.push(gained);
            }
        }
    }
}

impl Occurrences {
    fn add(&mut self, word: u32, count: u64) {
        self.count += count;
        self.words.push(word);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Counts all pairs afresh before each merge.
    fn reference(mut tokens: Vec<String>, mut words: Vec<(Vec<u32>, u64)>) -> Vec<String> {
        loop {
            let mut counts = BTreeMap::<Pair, u64>::new();
            for (pieces, count) in &words {
                pieces.array_windows().for_each(|&pair| *counts.entry(pair).or_default() += count);
            }
            let best = counts.into_iter().max_by_key(|&(pair, count)| (count, Reverse(pair)));
            let Some((pair, _)) = best else { return tokens };
            let token = format!("{}{}", tokens[pair[0] as usize], &tokens[pair[1] as usize][2..]);
            if !tokens.contains(&token) {
                tokens.push(token.clone());
            }
            let id = tokens.iter().position(|known| *known == token).unwrap() as u32;
            for (pieces, _) in &mut words {
                while let Some(place) = pieces.windows(2).position(|found| found == pair) {
                    pieces.splice(place..place + 2, [id]);
                }
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_counting_afresh(
            words in prop::collection::vec((prop::collection::vec(0..3u32, 1..9), 1..5u64), 1..12),
        ) {
            let tokens = ["##a", "##b", "##c"].map(String::from).to_vec();
            let join = super::super::wordpiece::join;
            let (merged, _) = Merger::new(tokens.clone(), words.clone(), join).grow_to(usize::MAX);
            prop_assert_eq!(merged, reference(tokens, words));
        }
    }
}
