//! What a user supplies: data handling, a model and a loss. The crate `coord` exports all of this
//! module, so it only ever grows.

mod check;
mod example;
mod settings;

use anyhow::Result;

pub use self::check::{check_layer, check_loss};
pub use self::example::{Example, Record};
pub(crate) use self::example::{Prediction, Tokens};
pub use self::settings::Settings;
pub(crate) use self::settings::{LOSS_KEY, TOKENS_KEY};
use crate::Features;
pub use crate::graph::{Activation, Attention, Graph, Index, Table, Value};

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

/// An architecture. It describes its forward pass, from which the backward pass follows.
pub trait Model: Send + Sync + 'static {
    /// Adds the layers to `graph`, ending with [`Graph::predict`]. It is called several times, and
    /// must describe the same model each time. The order of its calls keys the initial weights
    /// and the dropout masks.
    fn build(&self, graph: &mut Graph) -> Result<()>;

    /// This model's name for a tensor in `--init_checkpoint`, or `None` if it is not a weight.
    fn imported_name(&self, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    /// Whether this tensor of the model may be missing from `--init_checkpoint`, and then starts
    /// from the seed. By default it may if its name starts with a module such as `head`, `lm_head`,
    /// `cls` or `classifier`, or if it is a pooler's.
    fn is_head(&self, name: &str) -> bool {
        crate::import::is_named_as_a_head(name)
    }

    /// What an exported `config.json` holds, if not the job's settings.
    #[doc(hidden)]
    fn exported_config(&self) -> Option<serde_json::Value> {
        None
    }
}

/// A loss in place of cross-entropy. It runs on the host in `f32`, whatever the device, and the
/// job minimises its mean over the predictions of a batch.
pub trait Loss: Send + Sync + 'static {
    /// Returns the loss of one prediction, and writes its derivative by each logit to `grads`,
    /// which starts as zeros.
    fn compute(&self, logits: &[f32], label: usize, grads: &mut [f32]) -> f32;
}

/// A new layer, which maps each token's row to another. It runs on the host in `f32`, whatever
/// the device. Every output slice starts as zeros, `parameter_grads` aside.
pub trait Layer: Send + Sync + 'static {
    fn forward(&self, parameters: &[f32], input: &[f32], output: &mut [f32]);

    /// Writes `input_grad`, and adds to `parameter_grads`.
    fn backward(
        &self,
        parameters: &[f32],
        input: &[f32],
        output_grad: &[f32],
        input_grad: &mut [f32],
        parameter_grads: &mut [f32],
    );

    fn output_width(&self, input_width: usize) -> usize {
        input_width
    }

    /// The length of the layer's vector of parameters, which weight decay spares.
    fn parameter_count(&self, _input_width: usize) -> usize {
        0
    }

    /// What every parameter starts as.
    fn initial_value(&self) -> f32 {
        0.0
    }
}
