//! What an update rule is, and what it is given.

use anyhow::Result;
use coord_compute::ops::muon::Products;
use coord_compute::{Backend, Buffer};
use coord_job::OptimizerSpec;
use coord_model::StoredTensor;

/// One way of applying gradients to parameters.
pub(crate) struct Rule {
    /// It keeps an `f32` under each of these names for each element that it updates. They start as
    /// zeros, and checkpoints store them as `<name>.<parameter>`.
    pub state: &'static [&'static str],
    pub takes: Takes,
    /// Leaves the gradients zero, writes the working copy, and does not wait for the device.
    pub update: fn(&mut dyn Backend, &Arguments<'_>) -> Result<()>,
}

/// The tensors of a group that one call of a rule updates.
#[derive(Clone, Copy)]
pub(crate) enum Takes {
    /// Neighbours, with the zeros between them, for a rule that treats each element alone.
    Neighbours,
    One,
    /// Tensors of one shape, wherever they lie, up to as many as the function gives for one of
    /// them and for whether the device batches its products. Every other rule of the algorithm
    /// must keep this one's state too.
    Batch(fn(&StoredTensor, bool) -> usize),
}

/// What differs from one update to the next.
#[derive(Clone, Copy)]
pub struct Update {
    /// Counts the updates from 1, leaving out skipped steps.
    pub number: u64,
    pub learning_rate: f64,
    /// Finite, and with the loss scale divided out.
    pub grad_norm: f64,
    /// What the stored gradients are too large by.
    pub loss_scale: f64,
    /// The same for all replicas.
    pub products: Products,
}

/// The buffers are equally long, but for the scratch.
pub(crate) struct Arguments<'a> {
    pub parameters: Buffer,
    pub working: Option<Buffer>,
    pub grads: Buffer,
    /// In the order of [`Rule::state`].
    pub state: &'a [Buffer],
    pub scratch: &'a Buffer,
    pub first_tensor: &'a StoredTensor,
    /// Where each tensor starts in the buffers.
    pub starts: &'a [usize],
    /// Clips the gradients, and divides the loss scale out.
    pub grad_scale: f64,
    /// That of the parameters' group.
    pub weight_decay: f64,
    pub spec: &'a OptimizerSpec,
    pub update: Update,
}
