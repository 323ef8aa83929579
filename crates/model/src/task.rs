//! All that a trainer knows of what it trains.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use coord_compute::{LayerShape, Limits};
use coord_job::FeatureSummary;

use crate::{ArenaLen, Context, Layout, Parameter};

/// The features that every record of a job holds, by name.
pub type Features = BTreeMap<String, FeatureSummary>;

/// An architecture and its objective, configured. It holds no weights.
pub trait Task: Send + Sync {
    /// Refuses data that the model cannot take.
    fn check_data(&self, features: &Features) -> Result<()>;

    /// The most tokens in a record, for data that passed [`Task::check_data`].
    fn record_tokens(&self, features: &Features) -> usize;

    fn layout(&self) -> &Layout;

    fn parameter_count(&self) -> u64 {
        self.layout().parameter_count()
    }

    /// What an exported `config.json` holds.
    fn exported_config(&self) -> serde_json::Value;

    /// Our name for a tensor in someone else's file, or `None` if it is not a weight.
    fn imported_name(&self, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    /// Whether someone else's file may lack this tensor of ours.
    fn is_head(&self, name: &str) -> bool {
        crate::import::is_named_as_a_head(name)
    }

    fn loss(&self) -> &dyn Loss;

    /// A model that computes up to `capacity` records at once. It takes no device memory, so it
    /// also serves to ask how much a capacity needs.
    fn model(&self, features: &Features, capacity: usize) -> Box<dyn Model>;

    /// Likewise, one that keeps few activations and computes the rest again in its backward pass,
    /// to the same bits. `None` if it cannot.
    fn recomputing_model(&self, _features: &Features, _capacity: usize) -> Option<Box<dyn Model>> {
        None
    }
}

/// Holds a batch of decoded records and computes any part of it.
pub trait Model: Send {
    /// The largest shapes that it passes to a backend.
    fn limits(&self) -> Limits;

    /// What a backend is to be checked on before it trains this model.
    fn layer_shapes(&self) -> &[LayerShape];

    /// The size of the arena that its [`Context`] must bring.
    fn arena_len(&self) -> ArenaLen;

    /// Empties the batch.
    fn clear(&mut self);

    /// Says that the batch is for training, and gives the key, from the seed and the step, of any
    /// masks that are drawn afresh. Until then, since the last `clear`, a record fixes its own.
    fn key_masks(&mut self, _key: u64) {}

    /// Checks a serialised record and appends it to the batch, adds to the [`Loss`]'s `counts`,
    /// and returns the record's tokens. `slot` is its place in the global batch.
    fn push(&mut self, slot: u32, record: &[u8], counts: &mut [u64]) -> Result<u64>;

    /// Adds the share of `records`, which are no more than the capacity, to the loss's totals.
    /// With `backward` it applies dropout, and adds their share to the gradients too.
    fn compute(
        &mut self,
        context: &mut Context<'_>,
        records: Range<usize>,
        backward: Option<Backward<'_>>,
    ) -> Result<()>;
}

/// What training needs beyond evaluation.
pub struct Backward<'a> {
    /// Derived from the seed and the step.
    pub dropout_key: u64,
    /// The [`Loss`]'s counts over the whole global batch.
    pub counts: &'a [u64],
    /// To be called with a weight matrix once this pass is done with its gradient, and with those
    /// of all matrices declared after it. Calling it lets the all-reduce start early.
    pub finished: &'a mut dyn FnMut(Parameter) -> Result<()>,
}

/// A loss is a function of sums over records, so that a batch may be split in any way. *Counts*
/// are whole numbers known from the records alone; *totals* are computed on the device.
pub trait Loss: Send + Sync {
    fn count_len(&self) -> usize;

    fn total_len(&self) -> usize;

    /// The named terms that add up to the loss.
    fn parts(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)>;

    /// What an evaluation reports, from the sums over all its batches.
    fn scores(&self, totals: &[f64], counts: &[u64]) -> Vec<(&'static str, f64)>;
}
