//! Token shards: records of unpadded tokens, which a task masks afresh as it trains.

use serde::{Deserialize, Serialize};

/// The files that may make up a Hugging Face tokenizer.
pub const TOKENIZER_FILES: [&str; 12] = [
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "chat_template.jinja",
    TOKENIZER_CODE_FILE,
];

/// One that an export may need. It is only ever written, and never read or fetched.
pub const TOKENIZER_CODE_FILE: &str = "tokenization_plain.py";

/// How text is arranged in the `input_ids` of token shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenLayout {
    /// BERT's `start A end B end`, with `segment_ids` and `next_sentence_labels`.
    Pairs,
    /// RoBERTa's `start sentences end`, with another `end` between documents. A text that was cut
    /// to fit may lack its last `end`.
    Sentences,
    /// GPT-2's: documents, each followed by `end`, cut into records wherever one is full. Some
    /// tokenizers also put `start` before each.
    Packed,
}

/// The ids of a tokenizer's special tokens. One id may play several parts, as in GPT-2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpecialIds {
    /// `[CLS]`, `<s>` or `<|endoftext|>`.
    pub start: u32,
    /// `[SEP]`, `</s>` or `<|endoftext|>`.
    pub end: u32,
    pub pad: Option<u32>,
    pub unknown: Option<u32>,
    pub mask: Option<u32>,
}

/// How many tokens of a record to mask, and in what units.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaskingSettings {
    pub probability: f64,
    pub max_predictions: usize,
    /// The records then hold `word_starts`: 0 for a token that continues a word, and else 1.
    pub whole_word: bool,
}

/// All that a task needs to know of token shards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenFormat {
    pub layout: TokenLayout,
    /// No record is longer.
    pub max_seq_length: usize,
    pub vocab_size: usize,
    pub specials: SpecialIds,
    /// `None` for [`TokenLayout::Packed`].
    pub masking: Option<MaskingSettings>,
}
