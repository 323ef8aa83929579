//! The special tokens that Hugging Face puts around a text, or around a pair of texts.

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

/// Stand for the first and the second text among the ids.
const FIRST: u32 = u32::MAX - 1;
const SECOND: u32 = u32::MAX;

/// Ids, each with its token type.
#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub single: Vec<(u32, u32)>,
    pub pair: Vec<(u32, u32)>,
}

impl Template {
    /// BERT's, and with no `end` that of causal models.
    pub fn around(start: Option<u32>, end: Option<u32>) -> Self {
        let typed =
            |ids: [Option<u32>; 3], kind| ids.into_iter().flatten().map(move |id| (id, kind));
        let single: Vec<_> = typed([start, Some(FIRST), end], 0).collect();
        let pair = single.iter().copied().chain(typed([None, Some(SECOND), end], 1)).collect();
        Self { single, pair }
    }

    pub fn robertas(start: u32, end: u32) -> Self {
        let untyped = |ids: &[u32]| ids.iter().map(|&id| (id, 0)).collect();
        Self {
            single: untyped(&[start, FIRST, end]),
            pair: untyped(&[start, FIRST, end, end, SECOND, end]),
        }
    }

    /// What a `post_processor` does.
    pub fn read(post_processor: &Value) -> Result<Self> {
        let processor: PostProcessorWrapper = serde_json::from_str(&post_processor.to_string())
            .context("cannot read its `post_processor`")?;
        let text = |id| Encoding::from_tokens(vec![Token::new(id, "a".into(), (0, 1))], 0);
        let apply = |second: Option<Encoding>| {
            let whole = processor.process(text(FIRST), second, true).map_err(|it| anyhow!(it))?;
            anyhow::Ok(whole.get_ids().iter().copied().zip(whole.get_type_ids().to_vec()).collect())
        };
        Ok(Self { single: apply(None)?, pair: apply(Some(text(SECOND)))? })
    }

    pub fn write(&self, tokens: &[String]) -> Value {
        let mut specials = json!({});
        let mut write = |pieces: &[(u32, u32)]| -> Vec<Value> {
            let written = pieces.iter().map(|&(id, kind)| match id {
                FIRST => json!({"Sequence": {"id": "A", "type_id": kind}}),
                SECOND => json!({"Sequence": {"id": "B", "type_id": kind}}),
                _ => {
                    let token = &tokens[id as usize];
                    specials[token] = json!({"id": token, "ids": [id], "tokens": [token]});
                    json!({"SpecialToken": {"id": token, "type_id": kind}})
                }
            });
            written.collect()
        };
        let single = write(&self.single);
        let pair = write(&self.pair);
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials})
    }

    /// The token that comes before a text.
    pub fn start(&self) -> Option<u32> {
        self.single.first().map(|&(id, _)| id).filter(|&id| id != FIRST)
    }

    pub fn end(&self) -> Option<u32> {
        self.single.last().map(|&(id, _)| id).filter(|&id| id != FIRST)
    }
}
