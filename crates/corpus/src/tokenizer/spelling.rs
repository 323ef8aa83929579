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

    pub fn edges(self, token: &str) -> Edges {
        if self == Self::WordPiece {
            return Edges { always_continues: token.starts_with(CONTINUATION), ..Edges::default() };
        }
        let mut bytes = Vec::new();
        self.push_text(token, &mut bytes);
        // Characters of up to two bytes are those of the scripts that have spaces.
        let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || (0x80..0xe0).contains(byte);
        let last_character = bytes.iter().rfind(|&&byte| !is_inner(byte)).or(bytes.last());
        Edges {
            always_continues: bytes.first().is_some_and(|&byte| is_inner(byte)),
            starts_with_letter: bytes.first().is_some_and(is_letter),
            ends_with_letter: last_character.is_some_and(is_letter),
        }
    }
}

fn is_inner(byte: u8) -> bool {
    (0x80..0xc0).contains(&byte)
}

/// What of a token tells where words start.
#[derive(Clone, Copy, Default)]
pub struct Edges {
    always_continues: bool,
    starts_with_letter: bool,
    ends_with_letter: bool,
}

impl Edges {
    pub fn continues(self, before: Self) -> bool {
        self.always_continues || self.starts_with_letter && before.ends_with_letter
    }
}
