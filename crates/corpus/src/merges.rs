//! Grows a vocabulary by joining the most frequent pair of neighbouring pieces, again and again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::tokenizer::vocabulary::CONTINUATION;

type Pair = [u32; 2];

#[derive(Default)]
struct Occurrences {
    count: u64,
    /// The words that hold the pair or once did, perhaps repeated.
    words: Vec<u32>,
}

pub struct Merger {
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
    pub fn new(tokens: Vec<String>, words: Vec<(Vec<u32>, u64)>) -> Self {
        let mut pairs = FxHashMap::<Pair, Occurrences>::default();
        for (index, (pieces, count)) in (0..).zip(&words) {
            for &pair in pieces.array_windows() {
                pairs.entry(pair).or_default().add(index, *count);
            }
        }
        let queue = pairs.iter().map(|(&pair, found)| (found.count, Reverse(pair))).collect();
        Self { ids: tokens.iter().cloned().zip(0..).collect(), tokens, words, pairs, queue }
    }

    pub fn grow_to(mut self, size: usize) -> Vec<String> {
        while self.tokens.len() < size
            && let Some((queued, Reverse(pair))) = self.queue.pop()
        {
            match self.pairs[&pair].count {
                0 => {}
                count if count == queued => self.merge(pair),
                count => self.queue.push((count, Reverse(pair))),
            }
        }
        self.tokens
    }

    fn merge(&mut self, pair: Pair) {
        let merged = self.id_of_merged(pair);
        let mut grown = Vec::new();
        for word in std::mem::take(&mut self.pairs.entry(pair).or_default().words) {
            self.merge_in_word(word, pair, merged, &mut grown);
        }
        grown.sort_unstable();
        grown.dedup();
        self.queue.extend(grown.into_iter().map(|pair| (self.pairs[&pair].count, Reverse(pair))));
    }

    fn id_of_merged(&mut self, [left, right]: Pair) -> u32 {
        let token =
            self.tokens[left as usize].clone() + &self.tokens[right as usize][CONTINUATION.len()..];
        *self.ids.entry(token).or_insert_with_key(|token| {
            self.tokens.push(token.clone());
            self.tokens.len() as u32 - 1
        })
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
            let merged = Merger::new(tokens.clone(), words.clone()).grow_to(usize::MAX);
            prop_assert_eq!(merged, reference(tokens, words));
        }
    }
}
