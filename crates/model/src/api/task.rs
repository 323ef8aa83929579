//! What turns records into examples.

use anyhow::Result;

use super::{Documents, Example, Record};
use crate::Features;

/// Data handling: turns a stored record into the tokens that a model reads, and what it predicts.
pub trait Task: Send + Sync + 'static {
    /// Fills `example`, which starts empty. It must depend on `record` alone, its random numbers
    /// included, so that any number of ranks gives the same run.
    fn example(&self, record: &mut Record<'_>, example: &mut Example) -> Result<()>;

    /// How `coord launch` cuts raw text into records.
    fn text_layout() -> TextLayout
    where
        Self: Sized,
    {
        TextLayout::Sentences
    }

    /// Refuses shards that the task cannot read.
    #[doc(hidden)]
    fn check_data(&self, _features: &Features) -> Result<()> {
        Ok(())
    }

    /// In a record of at most `tokens` tokens.
    #[doc(hidden)]
    fn most_predictions(&self, _features: &Features, tokens: usize) -> usize {
        tokens
    }

    /// How an example is cut into documents that do not attend to one another, if it is.
    #[doc(hidden)]
    fn documents(&self) -> Option<Documents> {
        None
    }

    /// What the metrics call the loss and the accuracy.
    #[doc(hidden)]
    fn score_names(&self) -> [&'static str; 2] {
        ["prediction_loss", "prediction_accuracy"]
    }
}

/// How raw text becomes records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TextLayout {
    /// Whole sentences between a start and an end token, as RoBERTa reads them.
    Sentences,
    /// Documents one after another, cut wherever a record is full, as GPT-2 reads them.
    Packed,
    /// Google's padded sentence pairs, with their masks stored.
    MaskedPairs,
}
