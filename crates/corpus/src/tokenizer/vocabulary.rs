//! Tokens and their ids.

use anyhow::{Result, ensure};

use super::pieces::Pieces;

/// What marks a WordPiece token that continues a word.
pub const CONTINUATION: &str = "##";
pub const MAX_TOKENS: usize = 1 << 22;

pub struct Vocabulary {
    /// The model's own, and then those that were added.
    tokens: Vec<String>,
    own: usize,
    /// Of the model's own. A repeated token has the id of its last line, as in Google's repository.
    ids: Pieces,
    /// The id of each distinct token, in the order of their first lines.
    pub distinct: Vec<u32>,
}

impl Vocabulary {
    pub fn new(tokens: Vec<String>) -> Self {
        let mut ids = Pieces::with_capacity(tokens.len());
        let mut distinct: Vec<u32> = (0..tokens.len() as u32).collect();
        distinct.retain(|&id| ids.insert(&tokens[id as usize], id).is_none());
        if distinct.len() < tokens.len() {
            distinct.iter_mut().for_each(|id| *id = ids.get(&tokens[*id as usize]).unwrap_or(*id));
        }
        Self { own: tokens.len(), tokens, ids, distinct }
    }

    /// Returns the new token's id.
    pub fn add(&mut self, token: &str) -> Result<u32> {
        // Hugging Face counts on from the number of distinct tokens.
        ensure!(
            self.distinct.len() == self.tokens.len(),
            "the added token {token:?} would share its id with another, since the vocabulary \
             repeats a token or skips an id"
        );
        let id = self.tokens.len() as u32;
        self.tokens.push(token.into());
        self.distinct.push(id);
        Ok(id)
    }

    pub fn tokens(&self) -> &[String] {
        &self.tokens
    }

    pub fn own_tokens(&self) -> &[String] {
        &self.tokens[..self.own]
    }

    /// The id of one of the model's own tokens.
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
