//! WordPiece: each word becomes the longest pieces that the vocabulary has.

use std::ops::Range;

use super::cache;
use super::cuts::Cuts;
use super::pieces::Pieces;
use super::scratch::Scratch;
use super::steps::Steps;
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
    /// `None` unless the steps are BERT's.
    pub fn new(steps: &Steps, vocabulary: &Vocabulary) -> Option<Self> {
        let Steps { normalizer, pre_tokenizer, model, .. } = steps;
        let is_berts = model["type"] == "WordPiece"
            && model["continuing_subword_prefix"] == CONTINUATION
            && normalizer["type"] == "BertNormalizer"
            && normalizer["clean_text"] == true
            && pre_tokenizer["type"] == "BertPreTokenizer";
        let unknown = vocabulary.id(model["unk_token"].as_str().filter(|_| is_berts)?)?;
        let mut rules = Rules::new(steps.lower_cases());
        rules.strip_accents = steps.strips_accents();
        rules.isolates_chinese = normalizer["handle_chinese_chars"] == true;
        rules.max_word_chars = model["max_input_chars_per_word"].as_u64()? as usize;
        let tokens = vocabulary.own_tokens();
        let mut continuations = Pieces::default();
        for (token, id) in tokens.iter().zip(0..) {
            if let Some(piece) = token.strip_prefix(CONTINUATION) {
                continuations.insert(piece, id);
            }
        }
        let longest_piece = tokens.iter().map(String::len).max().unwrap_or(0);
        Some(Self { rules, continuations, longest_piece, unknown })
    }

    /// Appends the ids of `text[run]`. A cut inside a word counts as one at its end.
    pub fn push(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        run: Range<usize>,
        cuts: &mut Cuts<'_>,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) {
        let text = &text[..run.end];
        let mut start = run.start;
        while start < run.end {
            cuts.pass(start, ids.len());
            let end = self.rules.next_border(text, cuts.next());
            self.push_words(vocabulary, &text[start..end], scratch, ids);
            start = end;
        }
    }

    fn push_words(
        &self,
        vocabulary: &Vocabulary,
        mut text: &str,
        Scratch { cache, word: buffer, .. }: &mut Scratch,
        ids: &mut Vec<u32>,
    ) {
        // No rule of WordPiece looks across a space.
        let mut words = [("", 0); 32];
        while !text.is_empty() {
            // The slots of several words are fetched side by side, before any is needed.
            let mut count = 0;
            while count < words.len() && !text.is_empty() {
                let length = cache::first_space(text.as_bytes());
                cache.prefetch(text.as_bytes(), length);
                words[count] = (text, length);
                count += 1;
                text = text.get(length + 1..).unwrap_or_default();
            }
            for &(text, length) in words[..count].iter().filter(|(_, length)| *length > 0) {
                cache.push(text.as_bytes(), length, ids, |ids| {
                    let push_word = |word: &str| self.push_word(word, vocabulary, ids);
                    self.rules.split(&text[..length], buffer, push_word);
                });
            }
        }
    }

    fn push_word(&self, word: &str, vocabulary: &Vocabulary, ids: &mut Vec<u32>) {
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

#[cfg(test)]
mod tests {
    use crate::Tokenizer;

    fn tokenizer() -> Tokenizer {
        let tokens = "[UNK] [CLS] [SEP] [MASK] un una ##ff ##able ##a a 中".split(' ');
        Tokenizer::from_tokens(&tokens.map(String::from).collect::<Vec<_>>(), true).unwrap()
    }

    #[test]
    fn takes_the_longest_piece_and_gives_up_on_the_whole_word() {
        assert_eq!(tokenizer().encode("Unaffable unaffé 中").unwrap(), [5, 6, 7, 0, 10]);
        assert_eq!(tokenizer().decode(&[5, 6, 7, 0, 10, 11]), "unaffable [UNK] 中<id 11>");
    }

    #[test]
    fn a_word_may_have_100_characters_and_for_google_200() {
        for (tokenizer, most) in [(tokenizer(), 100), (tokenizer().by_googles_rules(), 200)] {
            assert_eq!(tokenizer.encode(&"a".repeat(most)).unwrap().len(), most);
            assert_eq!(tokenizer.encode(&"a".repeat(most + 1)).unwrap(), [0]);
        }
    }

    #[test]
    fn a_special_token_is_text_only_for_google() {
        assert_eq!(tokenizer().encode("a [MASK]a[SEP]").unwrap(), [9, 3, 9, 2]);
        assert_eq!(tokenizer().by_googles_rules().encode("a [MASK]").unwrap(), [9, 0, 0, 0]);
    }
}
