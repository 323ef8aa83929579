//! WordPiece: each word becomes the longest pieces that the vocabulary has.

use anyhow::{Context, Result};
use coord_job::SpecialIds;

use super::pieces::Pieces;
use super::vocabulary::{CONTINUATION, Vocabulary};
use super::words::Rules;

pub struct WordPiece {
    pub rules: Rules,
    /// The pieces that continue a word, without their mark.
    continuations: Pieces,
    longest_piece: usize,
    unknown: u32,
}

impl WordPiece {
    pub fn new(vocabulary: &Vocabulary, rules: Rules) -> Result<(Self, SpecialIds)> {
        let special = |token: &str| {
            vocabulary.id(token).with_context(|| {
                format!(
                    "the vocabulary has no line `{token}`; give a WordPiece vocab.txt, \
                     one token a line, or make one with `shard-tool vocab`"
                )
            })
        };
        let unknown = special("[UNK]")?;
        let specials = SpecialIds {
            start: special("[CLS]")?,
            end: special("[SEP]")?,
            mask: Some(special("[MASK]")?),
            unknown: Some(unknown),
            pad: vocabulary.id("[PAD]"),
        };
        let tokens = vocabulary.tokens();
        let mut continuations = Pieces::default();
        for (token, id) in tokens.iter().zip(0..) {
            if let Some(piece) = token.strip_prefix(CONTINUATION) {
                continuations.insert(piece, id);
            }
        }
        let longest_piece = tokens.iter().map(String::len).max().unwrap_or(0);
        Ok((Self { rules, continuations, longest_piece, unknown }, specials))
    }

    pub fn push_word(&self, word: &str, vocabulary: &Vocabulary, ids: &mut Vec<u32>) {
        let start = ids.len();
        if self.rules.is_too_long(word) || self.push_pieces(word, vocabulary, ids).is_none() {
            ids.truncate(start);
            ids.push(self.unknown);
        }
    }

    fn push_pieces(&self, word: &str, vocabulary: &Vocabulary, ids: &mut Vec<u32>) -> Option<()> {
        let mut rest = word;
        ids.push(self.take_longest(&mut rest, |piece| vocabulary.id(piece))?);
        while !rest.is_empty() {
            ids.push(self.take_longest(&mut rest, |piece| self.continuations.get(piece))?);
        }
        Some(())
    }

    fn take_longest(&self, rest: &mut &str, lookup: impl Fn(&str) -> Option<u32>) -> Option<u32> {
        let mut lengths = (1..=rest.len().min(self.longest_piece)).rev();
        let (id, length) =
            lengths.find_map(|length| Some((lookup(rest.get(..length)?)?, length)))?;
        *rest = &rest[length..];
        Some(id)
    }
}

pub fn push_text(token: &str, text: &mut Vec<u8>) {
    let continuation = token.strip_prefix(CONTINUATION).filter(|_| !text.is_empty());
    if continuation.is_none() && !text.is_empty() {
        text.push(b' ');
    }
    text.extend(continuation.unwrap_or(token).bytes());
}

#[cfg(test)]
mod tests {
    use crate::Tokenizer;

    fn tokenizer() -> Tokenizer {
        let tokens = "[UNK] [CLS] [SEP] [MASK] un una ##ff ##able ##a a 中".split(' ');
        Tokenizer::from_tokens(tokens.map(String::from).collect(), true).unwrap()
    }

    #[test]
    fn takes_the_longest_piece_and_gives_up_on_the_whole_word() {
        assert_eq!(tokenizer().encode("Unaffable unaffé 中"), [5, 6, 7, 0, 10]);
        assert_eq!(tokenizer().decode(&[5, 6, 7, 0, 10, 11]), "unaffable [UNK] 中<id 11>");
    }

    #[test]
    fn a_word_may_have_200_characters() {
        assert_eq!(tokenizer().encode(&"a".repeat(200)).len(), 200);
        assert_eq!(tokenizer().encode(&"a".repeat(201)), [0]);
    }

    #[test]
    fn a_special_token_is_text_unless_marks_are_asked_for() {
        assert_eq!(tokenizer().encode("a [MASK]"), [9, 0, 0, 0]);
        assert_eq!(tokenizer().encode_marked("a [MASK]a[SEP]"), [9, 3, 9, 2]);
    }
}
