//! Byte-level BPE: a word's bytes are joined pair by pair, in the order of the merges.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::{Context, Result};
use coord_job::SpecialIds;
use rustc_hash::FxHashMap;
use unicode_general_category::{GeneralCategory as Category, get_general_category};

use super::cache::WordCache;
use super::vocabulary::Vocabulary;

/// A longer word is merged in parts, which bounds the memory.
const MAX_WORD_BYTES: usize = 1 << 16;
/// Stands for a piece that was joined to the one before it.
const GONE: u32 = u32::MAX;

/// The printable character that stands for each byte in a token.
const CHARACTERS: [char; 256] = {
    let (mut characters, mut byte, mut spare) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let is_printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        characters[byte] = char::from_u32(if is_printable { byte as u32 } else { spare }).unwrap();
        spare += !is_printable as u32;
        byte += 1;
    }
    characters
};

fn byte_of(c: char) -> Option<u8> {
    CHARACTERS.iter().position(|&known| known == c).map(|byte| byte as u8)
}

pub struct Bpe {
    pub merges: Vec<[u32; 2]>,
    /// Special tokens, which no merge makes.
    pub added: Vec<u32>,
    pub add_prefix_space: bool,
    /// A pair's place among the merges, and what it becomes.
    ranks: FxHashMap<[u32; 2], (u32, u32)>,
    byte_ids: Vec<u32>,
}

#[derive(Default)]
pub struct Scratch {
    pieces: Vec<Piece>,
    /// Ranks of pairs, each with the place of its left piece.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

#[derive(Clone, Copy)]
struct Piece {
    id: u32,
    before: u32,
    after: u32,
}

impl Bpe {
    pub fn new(
        vocabulary: &Vocabulary,
        pairs: &[(&str, &str)],
        mut added: Vec<u32>,
        add_prefix_space: bool,
    ) -> Result<(Self, SpecialIds)> {
        let id = |token: &str| {
            vocabulary.id(token).with_context(|| {
                format!("the vocabulary lacks `{token}`, which its byte-level BPE needs")
            })
        };
        let byte_ids = CHARACTERS.iter().map(|c| id(&c.to_string())).collect::<Result<_>>()?;
        let (mut merges, mut ranks) = (Vec::new(), FxHashMap::default());
        for (&(left, right), rank) in pairs.iter().zip(0..) {
            let pair = [id(left)?, id(right)?];
            ranks.insert(pair, (rank, id(&[left, right].concat())?));
            merges.push(pair);
        }
        let any = |names: &[&str]| names.iter().find_map(|name| vocabulary.id(name));
        let end = any(&["</s>", "<|endoftext|>", "[SEP]"])
            .context("the vocabulary has neither `</s>` nor `<|endoftext|>` to end a document")?;
        let specials = SpecialIds {
            start: any(&["<s>", "[CLS]"]).unwrap_or(end),
            end,
            pad: any(&["<pad>", "<|pad|>", "[PAD]"]),
            unknown: any(&["<unk>", "[UNK]"]),
            mask: any(&["<mask>", "[MASK]"]),
        };
        added.extend([specials.start, end]);
        added.extend([specials.pad, specials.unknown, specials.mask].into_iter().flatten());
        added.sort_unstable();
        added.dedup();
        Ok((Self { merges, added, add_prefix_space, ranks, byte_ids }, specials))
    }

    pub fn id_of_byte(&self, byte: u8) -> u32 {
        self.byte_ids[usize::from(byte)]
    }

    pub fn push(
        &self,
        text: &str,
        cache: &mut WordCache,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) {
        if self.add_prefix_space && !text.is_empty() && !text.starts_with(' ') {
            return self.push(&format!(" {text}"), cache, scratch, ids);
        }
        let mut rest = text;
        while !rest.is_empty() {
            let (word, after) = rest.split_at(first_word(rest));
            cache.push(rest.as_bytes(), word.len(), ids, |ids| {
                for part in word.as_bytes().chunks(MAX_WORD_BYTES) {
                    self.merge(part, scratch);
                    ids.extend(
                        scratch.pieces.iter().map(|piece| piece.id).filter(|&id| id != GONE),
                    );
                }
            });
            rest = after;
        }
    }

    fn merge(&self, word: &[u8], Scratch { pieces, queue }: &mut Scratch) {
        pieces.clear();
        pieces.extend(word.iter().zip(0u32..).map(|(&byte, place)| Piece {
            id: self.id_of_byte(byte),
            before: place.wrapping_sub(1),
            after: place + 1,
        }));
        let merge_at = |pieces: &[Piece], place: u32| {
            let left = pieces.get(place as usize)?;
            self.ranks.get(&[left.id, pieces.get(left.after as usize)?.id]).copied()
        };
        let entry = |pieces: &[Piece], place| Some(Reverse((merge_at(pieces, place)?.0, place)));
        queue.extend((0..word.len() as u32).filter_map(|place| entry(pieces, place)));
        while let Some(Reverse((rank, place))) = queue.pop() {
            // The pair may have changed since it was queued.
            let Some((_, id)) = merge_at(pieces, place).filter(|now| now.0 == rank) else {
                continue;
            };
            let left = pieces[place as usize];
            let after = pieces[left.after as usize].after;
            pieces[left.after as usize].id = GONE;
            pieces[place as usize] = Piece { id, after, ..left };
            if let Some(next) = pieces.get_mut(after as usize) {
                next.before = place;
            }
            queue.extend([left.before, place].into_iter().filter_map(|at| entry(pieces, at)));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Letter,
    Number,
    Space,
    Other,
}

#[inline]
fn class_of(c: char) -> Class {
    match c {
        'a'..='z' | 'A'..='Z' => Class::Letter,
        _ if c.is_whitespace() => Class::Space,
        _ => match get_general_category(c) {
            Category::UppercaseLetter
            | Category::LowercaseLetter
            | Category::TitlecaseLetter
            | Category::ModifierLetter
            | Category::OtherLetter => Class::Letter,
            Category::DecimalNumber | Category::LetterNumber | Category::OtherNumber => {
                Class::Number
            }
            _ => Class::Other,
        },
    }
}

/// The length of the first word by GPT-2's rule: an English contraction, or a run of one class
/// with the space before it, or spaces but for the last before a word.
fn first_word(text: &str) -> usize {
    if let Some(rest) = text.strip_prefix('\'')
        && let Some(end) =
            ["s", "t", "re", "ve", "m", "ll", "d"].into_iter().find(|end| rest.starts_with(end))
    {
        return 1 + end.len();
    }
    let body = text.strip_prefix(' ').unwrap_or(text);
    let class = body.chars().next().map_or(Class::Space, class_of);
    let rest = body.trim_start_matches(|c| class_of(c) == class);
    let run = &text[..text.len() - rest.len()];
    match run.char_indices().next_back() {
        Some((last, _)) if class == Class::Space && last > 0 && !rest.is_empty() => last,
        _ => run.len(),
    }
}

pub fn push_text(token: &str, text: &mut Vec<u8>) {
    let bytes: Option<Vec<u8>> = token.chars().map(byte_of).collect();
    text.extend_from_slice(bytes.as_deref().unwrap_or(token.as_bytes()));
}

/// Whether `token` finishes a character, or adds letters to letters in a script that has spaces.
pub fn continues_a_word(before: &str, token: &str) -> bool {
    let is_letter = |byte: u8| byte.is_ascii_alphanumeric() || (0x80..0xe0).contains(&byte);
    let last = before.chars().next_back().and_then(byte_of);
    token.chars().next().and_then(byte_of).is_some_and(|first| {
        (0x80..0xc0).contains(&first) || is_letter(first) && last.is_some_and(is_letter)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_follow_the_published_pattern() {
        let (mut rest, mut words) = ("We'll pay  20€, 'Tis\t\tné \n x  ", Vec::new());
        while !rest.is_empty() {
            let word;
            (word, rest) = rest.split_at(super::first_word(rest));
            words.push(word);
        }
        assert_eq!(words.join("|"), "We|'ll| pay| | 20|€,| '|Tis|\t|\t|né| \n| x|  ");
    }
}
