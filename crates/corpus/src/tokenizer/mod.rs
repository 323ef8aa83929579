//! Text to token ids and back: WordPiece, or the byte-level BPE of RoBERTa and GPT-2.

mod bpe;
mod cache;
mod files;
mod json;
mod pieces;
pub(crate) mod vocabulary;
mod wordpiece;
pub(crate) mod words;

use std::sync::Mutex;

use anyhow::Result;
use coord_job::SpecialIds;

use bpe::Bpe;
use cache::WordCache;
use vocabulary::Vocabulary;
use wordpiece::WordPiece;
use words::{Rules, WordSplitter};

pub struct Tokenizer {
    vocabulary: Vocabulary,
    specials: SpecialIds,
    model: Model,
    /// Those that no thread is using.
    caches: Mutex<Vec<WordCache>>,
}

enum Model {
    WordPiece(WordPiece),
    Bpe(Box<Bpe>),
}

impl Tokenizer {
    /// Google's tokenizer for these WordPiece tokens.
    pub fn from_tokens(tokens: Vec<String>, lower_case: bool) -> Result<Self> {
        Self::word_piece(tokens, Rules::google(lower_case))
    }

    fn word_piece(tokens: Vec<String>, rules: Rules) -> Result<Self> {
        let vocabulary = Vocabulary::new(tokens);
        let (model, specials) = WordPiece::new(&vocabulary, rules)?;
        Ok(Self { vocabulary, specials, model: Model::WordPiece(model), caches: Mutex::default() })
    }

    /// The tokens by id.
    pub fn tokens(&self) -> &[String] {
        self.vocabulary.tokens()
    }

    pub fn size(&self) -> usize {
        self.tokens().len()
    }

    /// The token as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<&str> {
        self.tokens().get(id as usize).map(String::as_str)
    }

    pub fn specials(&self) -> SpecialIds {
        self.specials
    }

    pub fn lower_case(&self) -> bool {
        matches!(&self.model, Model::WordPiece(model) if model.rules.lower_case)
    }

    pub fn is_byte_level(&self) -> bool {
        matches!(self.model, Model::Bpe(_))
    }

    /// Adds no special tokens, and takes the name of one for ordinary text.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, &[])
    }

    /// Adds no special tokens, but gives one that `text` spells out its id.
    pub fn encode_marked(&self, text: &str) -> Vec<u32> {
        let SpecialIds { start, end, pad, unknown, mask } = self.specials;
        let marks = [Some(start), Some(end), pad, unknown, mask];
        self.encode_with(text, &marks.into_iter().flatten().collect::<Vec<_>>())
    }

    pub(crate) fn encode_with(&self, mut text: &str, marks: &[u32]) -> Vec<u32> {
        let (mut encoder, mut ids) = (self.encoder(), Vec::new());
        let spelling = |id: u32| &self.tokens()[id as usize];
        while let Some((place, id)) =
            marks.iter().filter_map(|&id| Some((text.find(spelling(id))?, id))).min()
        {
            // A mask stands for a word together with the space before it.
            let is_mask = Some(id) == self.specials.mask;
            encoder.push(if is_mask { text[..place].trim_end() } else { &text[..place] }, &mut ids);
            ids.push(id);
            text = &text[place + spelling(id).len()..];
        }
        encoder.push(text, &mut ids);
        ids
    }

    /// Special tokens are spelled out, and an id beyond the vocabulary reads `<id N>`.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut bytes = Vec::new();
        ids.iter().for_each(|&id| self.push_text(id, &mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Appends the token to decoded text. A byte-level token may be part of a character.
    pub fn push_text(&self, id: u32, text: &mut Vec<u8>) {
        match (self.token(id), &self.model) {
            (None, _) => text.extend(format!("<id {id}>").bytes()),
            (Some(token), Model::WordPiece(_)) => wordpiece::push_text(token, text),
            (Some(token), Model::Bpe(_)) => bpe::push_text(token, text),
        }
    }

    /// Whether the token `id` belongs to the same word as the token before it.
    pub(crate) fn continues_a_word(&self, before: u32, id: u32) -> bool {
        let token = |id: u32| &self.tokens()[id as usize];
        match self.model {
            Model::WordPiece(_) => token(id).starts_with(vocabulary::CONTINUATION),
            Model::Bpe(_) => bpe::continues_a_word(token(before), token(id)),
        }
    }

    /// The token that stands between lines, where line breaks are kept.
    pub(crate) fn line_break(&self) -> Option<u32> {
        match &self.model {
            Model::WordPiece(_) => None,
            Model::Bpe(model) => Some(model.id_of_byte(b'\n')),
        }
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    pub(crate) fn encoder(&self) -> Encoder<'_> {
        let state = match &self.model {
            Model::WordPiece(model) => State::WordPiece(model, WordSplitter::new(model.rules)),
            Model::Bpe(model) => State::Bpe(model, bpe::Scratch::default()),
        };
        let cache = self.caches.lock().ok().and_then(|mut caches| caches.pop());
        Encoder { tokenizer: self, state, cache: Some(cache.unwrap_or_default()) }
    }
}

/// Keeps one thread's buffers from text to text.
pub(crate) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    state: State<'a>,
    /// Borrowed from the tokenizer until this is dropped.
    cache: Option<WordCache>,
}

enum State<'a> {
    WordPiece(&'a WordPiece, WordSplitter),
    Bpe(&'a Bpe, bpe::Scratch),
}

impl Encoder<'_> {
    pub fn push(&mut self, mut text: &str, ids: &mut Vec<u32>) {
        let cache = self.cache.get_or_insert_default();
        let (model, splitter) = match &mut self.state {
            State::Bpe(model, scratch) => return model.push(text, cache, scratch, ids),
            State::WordPiece(model, splitter) => (model, splitter),
        };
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
                    let vocabulary = &self.tokenizer.vocabulary;
                    splitter.split(&text[..length], |word| model.push_word(word, vocabulary, ids));
                });
            }
        }
    }
}

impl Drop for Encoder<'_> {
    fn drop(&mut self) {
        if let Ok(mut caches) = self.tokenizer.caches.lock() {
            caches.extend(self.cache.take());
        }
    }
}
