//! The task of GPT-2 and Llama: each token predicts the next.

use anyhow::Result;
use coord_job::refuse;

use crate::Features;
use crate::api::{Documents, Example, Record, Settings, Task, TextLayout};
use crate::features::POSITIONS;

pub struct CausalLm {
    documents: Option<Documents>,
}

impl CausalLm {
    pub fn new(settings: &Settings<'_>) -> Result<Self> {
        Ok(Self { documents: Documents::new(settings)? })
    }
}

impl Task for CausalLm {
    fn example(&self, record: &mut Record<'_>, example: &mut Example) -> Result<()> {
        let ids = record.tokens()?;
        example.tokens.extend(&ids, 0);
        ids.iter().skip(1).enumerate().for_each(|(index, &next)| example.predict(index, next));
        Ok(())
    }

    fn text_layout() -> TextLayout {
        TextLayout::Packed
    }

    fn check_data(&self, features: &Features) -> Result<()> {
        if features.contains_key(POSITIONS) {
            refuse!(
                "the records are padded and masked for BERT, and predicting the next token needs \
                 plain text; give raw text or packed token shards as --input_file"
            );
        }
        Ok(())
    }

    fn most_predictions(&self, _: &Features, tokens: usize) -> usize {
        tokens.saturating_sub(1)
    }

    fn documents(&self) -> Option<Documents> {
        self.documents
    }

    fn score_names(&self) -> [&'static str; 2] {
        ["causal_lm_loss", "causal_lm_accuracy"]
    }
}
