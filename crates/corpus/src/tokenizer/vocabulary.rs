//! Tokens and their ids.

use super::pieces::Pieces;
use crate::text::strip;

/// What marks a WordPiece token that continues a word.
pub const CONTINUATION: &str = "##";
pub const MAX_TOKENS: usize = 1 << 22;

pub struct Vocabulary {
    tokens: Vec<String>,
    /// A repeated token has the id of its last line, as in Google's repository.
    ids: Pieces,
    /// The id of each distinct token, in the order of their first lines.
    pub distinct: Vec<u32>,
}

impl Vocabulary {
    pub fn new(tokens: Vec<String>) -> Self {
        let mut ids = Pieces::with_capacity(tokens.len());
        let mut distinct: Vec<u32> = (0..tokens.len() as u32).collect();
        distinct.retain(|&id| ids.insert(strip(&tokens[id as usize]), id).is_none());
        if distinct.len() < tokens.len() {
            distinct
                .iter_mut()
                .for_each(|id| *id = ids.get(strip(&tokens[*id as usize])).unwrap_or(*id));
        }
        Self { tokens, ids, distinct }
    }

    pub fn tokens(&self) -> &[String] {
        &self.tokens
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.ids.get(token)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_repeated_token_keeps_its_last_id() {
        let vocabulary = super::Vocabulary::new(["x", "a", "y", "a", "b"].map(String::from).into());
        assert_eq!((vocabulary.id("a"), vocabulary.id("b")), (Some(3), Some(4)));
        assert_eq!(vocabulary.distinct, [0, 3, 2, 4]);
    }
}
