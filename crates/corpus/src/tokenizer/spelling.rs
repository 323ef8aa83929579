//! The text that a token stands for.

use super::bpe::byte_of;
use super::steps::Steps;
use super::vocabulary::CONTINUATION;

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// `##` marks a token that continues a word.
    WordPiece,
    /// A character stands for each byte.
    ByteLevel,
    /// `▁` stands for a space, and `<0xE4>` for a byte.
    SentencePiece,
}

impl Spelling {
    pub fn of(steps: &Steps) -> Self {
        match steps.model["type"].as_str() {
            _ if steps.is_byte_level() => Self::ByteLevel,
            Some("WordPiece" | "WordLevel") => Self::WordPiece,
            _ => Self::SentencePiece,
        }
    }

    pub fn push_text(self, token: &str, text: &mut Vec<u8>) {
        match self {
            Self::WordPiece => {
                let continuation = token.strip_prefix(CONTINUATION).filter(|_| !text.is_empty());
                if continuation.is_none() && !text.is_empty() {
                    text.push(b' ');
                }
                text.extend(continuation.unwrap_or(token).bytes());
            }
            Self::ByteLevel => {
                let bytes: Option<Vec<u8>> = token.chars().map(byte_of).collect();
                text.extend_from_slice(bytes.as_deref().unwrap_or(token.as_bytes()));
            }
            Self::SentencePiece => {
                let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
                    Some(byte) => text.push(byte),
                    None => text.extend(token.replace('▁', " ").bytes()),
                }
            }
        }
    }
}
