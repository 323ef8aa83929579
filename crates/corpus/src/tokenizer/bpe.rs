//! Byte-level BPE: a word's bytes are joined pair by pair, in the order of the merges.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::cuts::Cuts;
use super::patterns::Pattern;
use super::scratch::{Merging, Piece, Scratch};
use super::steps::{Steps, byte_level};
use super::vocabulary::Vocabulary;

/// Stands for a piece that was joined to the one before it.
const GONE: u32 = u32::MAX;

/// The printable character that stands for each byte in a token.
pub const CHARACTERS: [char; 256] = {
    let (mut characters, mut byte, mut spare) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let is_printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        characters[byte] = char::from_u32(if is_printable { byte as u32 } else { spare }).unwrap();
        spare += !is_printable as u32;
        byte += 1;
    }
    characters
};

pub fn byte_of(c: char) -> Option<u8> {
    let same = u8::try_from(c).ok().filter(|&byte| CHARACTERS[usize::from(byte)] == c);
    same.or_else(|| CHARACTERS.iter().position(|&known| known == c).map(|byte| byte as u8))
}

pub struct Bpe {
    pattern: Pattern,
    add_prefix_space: bool,
    /// Whether a word that is a token is taken whole.
    ignore_merges: bool,
    /// A pair's place among the merges, and what it becomes.
    ranks: FxHashMap<[u32; 2], (u32, u32)>,
    /// A byte that has no token is dropped, as Hugging Face drops it.
    byte_ids: [Option<u32>; 256],
    /// The ranks of the pairs of bytes, which are most of the pairs that are looked up.
    byte_ranks: Vec<[Option<u32>; 256]>,
}

impl Bpe {
    /// `None` unless the model and the pre-tokenizer are just what is built here.
    pub fn new(steps: &Steps, vocabulary: &Vocabulary) -> Result<Option<Self>> {
        let model = &steps.model;
        let is_unset = |key: &str| [json!(null), json!(false), json!("")].contains(&model[key]);
        let byte_ids = CHARACTERS.map(|c| vocabulary.id(&c.to_string()));
        let is_plain = model["type"] == "BPE"
            && ["continuing_subword_prefix", "end_of_word_suffix"].into_iter().all(is_unset)
            && (!byte_ids.contains(&None) || is_unset("unk_token") && is_unset("byte_fallback"));
        let Some(pattern) = pattern_of(&steps.pre_tokenizer).filter(|_| is_plain) else {
            return Ok(None);
        };
        let id = |token: &str| {
            let lacks = || format!("the vocabulary lacks `{token}`, which its merges need");
            vocabulary.id(token).with_context(lacks)
        };
        let mut ranks = FxHashMap::default();
        for ((left, right), rank) in steps.merges()?.into_iter().zip(0..) {
            ranks.insert([id(left)?, id(right)?], (rank, id(&[left, right].concat())?));
        }
        let rank = |left: Option<u32>, right: Option<u32>| Some(ranks.get(&[left?, right?])?.0);
        let byte_ranks = byte_ids.iter().map(|&left| byte_ids.map(|it| rank(left, it))).collect();
        let add_prefix_space = steps.pre_tokenizer["add_prefix_space"] == true;
        let ignore_merges = model["ignore_merges"] == true;
        Ok(Some(Self { pattern, add_prefix_space, ignore_merges, ranks, byte_ids, byte_ranks }))
    }

    /// Appends the ids of `text[run]`.
    pub fn push(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        run: Range<usize>,
        cuts: &mut Cuts<'_>,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) {
        let mut rest = &text[run.clone()];
        if self.add_prefix_space && !rest.starts_with(' ') {
            cuts.pass(run.start, ids.len());
            let places = cuts.take_before(run.end).iter().map(|place| place - run.start + 1);
            let places = places.collect::<Vec<_>>();
            let text = format!(" {rest}");
            let mut cuts = Cuts { ahead: &places, counts: cuts.counts };
            self.push(vocabulary, &text, 0..text.len(), &mut cuts, scratch, ids);
            return cuts.pass(usize::MAX, ids.len());
        }
        let Scratch { cache, word: spelled, merging } = scratch;
        while !rest.is_empty() {
            let (word, after) = rest.split_at(self.pattern.first_word(rest));
            let first = ids.len();
            cache.push(rest.as_bytes(), word.len(), ids, |ids| {
                if self.ignore_merges {
                    spelled.clear();
                    spelled.extend(word.bytes().map(|byte| CHARACTERS[usize::from(byte)]));
                    if let Some(id) = vocabulary.id(spelled) {
                        return ids.push(id);
                    }
                }
                self.merge(word.as_bytes(), merging);
                ids.extend(merging.pieces.iter().map(|piece| piece.id).filter(|&id| id != GONE));
            });
            if cuts.next() < run.end - after.len() {
                let mut offset = run.end - rest.len();
                for (index, &id) in ids.iter().enumerate().skip(first) {
                    cuts.pass(offset, index);
                    offset += vocabulary.tokens()[id as usize].chars().count();
                }
            }
            rest = after;
        }
    }

    fn merge(&self, word: &[u8], Merging { pieces, queue }: &mut Merging) {
        let mut last: Option<usize> = None;
        pieces.clear();
        for byte in word.iter().map(|&byte| usize::from(byte)) {
            let (Some(id), place) = (self.byte_ids[byte], pieces.len() as u32) else { continue };
            if let Some(rank) = last.replace(byte).and_then(|last| self.byte_ranks[last][byte]) {
                queue.push(Reverse((rank, place - 1)));
            }
            pieces.push(Piece { id, before: place.wrapping_sub(1), after: place + 1 });
        }
        let merge_at = |pieces: &[Piece], place: u32| {
            let left = pieces.get(place as usize)?;
            self.ranks.get(&[left.id, pieces.get(left.after as usize)?.id]).copied()
        };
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
            for place in [left.before, place] {
                if let Some((rank, _)) = merge_at(pieces, place) {
                    queue.push(Reverse((rank, place)));
                }
            }
        }
    }
}

fn pattern_of(pre_tokenizer: &Value) -> Option<Pattern> {
    if pre_tokenizer["type"] == "ByteLevel" {
        return (pre_tokenizer["use_regex"] == true).then_some(Pattern::Gpt2);
    }
    let [split, bytes] = pre_tokenizer["pretokenizers"].as_array()?.as_slice() else { return None };
    let isolates = split["behavior"] == "Isolated" && split["invert"] == false;
    Pattern::of(split["pattern"]["Regex"].as_str()?)
        .filter(|_| isolates && *bytes == byte_level(false, false))
}
