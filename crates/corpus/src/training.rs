//! Trains a WordPiece vocabulary: the corpus's characters first, then frequent merges of them.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use crate::merges::Merger;
use crate::text::{Texts, map_chunks};
use crate::tokenizer::vocabulary::{CONTINUATION, MAX_TOKENS};
use crate::tokenizer::words::{Rules, WordSplitter, stands_alone};
use crate::{Progress, Tokenizer};

const SPECIAL_TOKENS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
/// Past this many distinct words the rarest are forgotten, which bounds the memory.
const MAX_DISTINCT_WORDS: usize = 2 << 20;

/// A character, and whether it continues a word.
type Letter = (bool, char);
type Counts<T> = FxHashMap<T, u64>;

/// A vocabulary of `size` tokens, or fewer if every word is a token by then. It depends on the
/// text alone. `progress` counts the bytes read.
pub fn train_vocabulary(
    texts: &Texts,
    size: usize,
    lower_case: bool,
    progress: Progress<'_>,
) -> Result<Tokenizer> {
    let smallest = SPECIAL_TOKENS.len() + 1;
    ensure!(
        (smallest..=MAX_TOKENS).contains(&size),
        "the vocabulary's size is {size}; give {smallest} to {MAX_TOKENS}"
    );
    let (words, letters) = count(texts, lower_case, progress)?;
    ensure!(!words.is_empty(), texts.no_text());
    let alphabet = choose_alphabet(letters, size - SPECIAL_TOKENS.len());
    let ids: FxHashMap<Letter, u32> =
        alphabet.iter().copied().zip(SPECIAL_TOKENS.len() as u32..).collect();
    let spelled = words.into_iter().filter_map(|(word, count)| {
        let spelling: Option<_> = letters_of(&word).map(|l| ids.get(&l).copied()).collect();
        Some((spelling?, count))
    });
    let tokens = SPECIAL_TOKENS.into_iter().map(String::from).chain(alphabet.iter().map(token_of));
    Tokenizer::from_tokens(
        Merger::new(tokens.collect(), spelled.collect()).grow_to(size),
        lower_case,
    )
}

fn letters_of(word: &str) -> impl Iterator<Item = Letter> {
    word.char_indices().map(|(place, c)| (place > 0, c))
}

fn token_of(&(continues, c): &Letter) -> String {
    format!("{}{c}", if continues { CONTINUATION } else { "" })
}

fn count(
    texts: &Texts,
    lower_case: bool,
    progress: Progress<'_>,
) -> Result<(Counts<String>, Counts<Letter>)> {
    let (mut words, mut letters) = (Counts::default(), Counts::default());
    let mut add_chunk = |(chunk, _): (Counts<String>, bool)| {
        for (word, count) in chunk {
            letters_of(&word).for_each(|letter| *letters.entry(letter).or_default() += count);
            *words.entry(word).or_default() += count;
        }
        if words.len() > MAX_DISTINCT_WORDS {
            forget_the_rarer_half(&mut words);
        }
    };
    let add = |batch: Vec<_>| {
        batch.into_iter().for_each(&mut add_chunk);
        Ok(())
    };
    map_chunks(texts, 0, progress, |text| count_words(text, lower_case), add)?;
    Ok((words, letters))
}

fn count_words(text: &str, lower_case: bool) -> Counts<String> {
    let mut words = Counts::<String>::default();
    let rules = Rules::google(lower_case);
    WordSplitter::new(rules).split(text, |word| {
        if let Some(count) = words.get_mut(word) {
            *count += 1;
        } else if !rules.is_too_long(word) {
            words.insert(word.to_owned(), 1);
        }
    });
    words
}

fn forget_the_rarer_half(words: &mut Counts<String>) {
    let mut counts: Vec<u64> = words.values().copied().collect();
    let median = *counts.select_nth_unstable(words.len() / 2).1;
    words.retain(|_, count| *count > median);
}

/// Every letter that was seen, or else the most frequent that fit.
fn choose_alphabet(letters: Counts<Letter>, room: usize) -> Vec<Letter> {
    let mut alphabet: Vec<Letter> = letters.keys().copied().collect();
    if alphabet.len() > room {
        tracing::warn!(
            "the text's characters alone need a vocabulary of {}; the rarest will become [UNK]",
            alphabet.len() + SPECIAL_TOKENS.len()
        );
        alphabet.sort_unstable_by_key(|letter| (Reverse(letters[letter]), *letter));
        alphabet.truncate(room);
    }
    // Other text may start a word with what this text only has inside words, or the reverse.
    let unseen_forms: Vec<Letter> = (alphabet.iter())
        .map(|&(continues, c)| (!continues, c))
        .filter(|form| !stands_alone(form.1) && !letters.contains_key(form))
        .collect();
    if alphabet.len() + unseen_forms.len() <= room / 2 {
        alphabet.extend(unseen_forms);
    }
    alphabet.sort_unstable();
    alphabet
}

#[cfg(test)]
mod tests {
    use super::*;

    fn train(text: &str, size: usize) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let vocabulary = train_vocabulary(
            &Texts { paths: vec![file.path().into()], ..Texts::default() },
            size,
            true,
            &|_| {},
        )
        .unwrap();
        vocabulary.tokens()[SPECIAL_TOKENS.len()..].join(" ")
    }

    #[test]
    fn merges_the_most_frequent_pair_first() {
        assert_eq!(train("ab abc abc dc", 11), "a d ##b ##c ab abc");
    }

    #[test]
    fn stops_when_every_word_is_a_token() {
        assert_eq!(train("Ab 中。", 100), "a b 。 中 ##a ##b ab");
    }

    #[test]
    fn a_small_vocabulary_keeps_the_most_frequent_characters() {
        assert_eq!(train("一二二三三三", 7), "三 二");
    }

    #[test]
    fn the_rarer_words_are_forgotten_first() {
        let mut words = count_words("a b c c d d d e", true);
        forget_the_rarer_half(&mut words);
        assert_eq!(words, count_words("c c d d d", true));
    }
}
