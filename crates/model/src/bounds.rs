//! Every index is checked here, because a device would follow a wrong one out of bounds.

use anyhow::{Result, ensure};
use coord_job::refuse;

use crate::api::Example;
use crate::features::{
    Features, IDS, LABELS, REMAKE, SEGMENTS, all_below, below, check_kinds, record_tokens,
};

/// How many values of each index a model's tables have rows for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub ids: usize,
    pub segments: usize,
    pub positions: usize,
    /// The longest record, for a model that has no table of positions.
    pub length: usize,
    /// `None` until the model predicts.
    pub labels: Option<usize>,
    /// Whether it predicts next-sentence labels too.
    pub has_pairs: bool,
}

impl Default for Bounds {
    fn default() -> Self {
        let any = u32::MAX as usize;
        Self {
            ids: any,
            segments: any,
            positions: any,
            length: any,
            labels: None,
            has_pairs: false,
        }
    }
}

impl Bounds {
    /// What any task needs: tokens that the model has rows for.
    pub fn check_features(&self, features: &Features, reads_segments: bool) -> Result<()> {
        check_kinds(features, &[IDS])?;
        let Self { ids: words, segments, .. } = *self;
        let positions = self.positions.min(self.length);
        let tokens = record_tokens(features);
        if tokens > positions {
            refuse!(
                "the records are {tokens} tokens long, and the model has {positions} positions; raise \
                 max_position_embeddings in --model_config, or {REMAKE} and --max_seq_length \
                 {positions}"
            );
        }
        if features[IDS].min_length == 0 {
            refuse!("a record has 0 values in {IDS}, and the model needs at least 1; {REMAKE}");
        }
        let largest = |name: &str| features.get(name).map_or(0, |it| it.max_value.max(0) as usize);
        let token = largest(IDS).max(largest(LABELS));
        if token >= words {
            refuse!(
                "the records hold token id {token}, beyond the model's vocabulary of {words}; give \
                 --vocab_file the vocabulary that made the shards, or raise vocab_size in \
                 --model_config to at least {}",
                token + 1
            );
        }
        let segment = largest(SEGMENTS);
        if reads_segments && segment >= segments {
            refuse!(
                "the records hold {segment} in {SEGMENTS}, and the model has {segments} segments; \
                 raise type_vocab_size in --model_config to at least {}",
                segment + 1
            );
        }
        Ok(())
    }

    pub fn check_example(&self, example: &Example) -> Result<()> {
        let Example { tokens, predictions, most_tokens, most_predictions, .. } = example;
        ensure!(
            (1..=*most_tokens).contains(&tokens.len()) && predictions.len() <= *most_predictions,
            "the task made {} tokens and {} predictions of it, and the limits are 1 to \
             {most_tokens} and {most_predictions}",
            tokens.len(),
            predictions.len()
        );
        all_below(IDS, &tokens.ids, self.ids)?;
        all_below(SEGMENTS, &tokens.segments, self.segments)?;
        all_below("a token's position", &tokens.positions, self.positions)?;
        for prediction in predictions {
            let index = i64::try_from(prediction.token).unwrap_or(i64::MAX);
            below("a prediction's index", index, tokens.len())?;
            below("a prediction's label", prediction.label.into(), self.labels.unwrap_or(0))?;
        }
        Ok(())
    }
}
