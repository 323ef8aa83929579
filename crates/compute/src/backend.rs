//! The contract between models and devices.

use std::any::Any;

use anyhow::{Result, bail};
use coord_job::Precision;

use crate::ops::{
    Activation, AdamUpdate, AddNorm, AddNormBackward, Attention, AttentionBackward, Classify,
    GatherRows, LambUpdate, Linear, LinearBackward, LinearShape, ScatterAddRows, Summary,
};
use crate::{Buffer, Dropout, Element};

/// The largest shapes that a model will pass, from which a backend sizes its scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Rows of any operation.
    pub rows: usize,
    /// Columns of any operation, the classes of [`Classify`] aside.
    pub width: usize,
    pub sequences: usize,
    pub sequence_length: usize,
    pub heads: usize,
    pub head_size: usize,
    /// Rows of [`Classify`].
    pub classified_rows: usize,
    pub classes: usize,
}

/// One of a model's layers, at its largest micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerShape {
    Linear(LinearShape, Option<Activation>),
    Norm { width: usize },
    Attention { heads: usize, head_size: usize, length: usize, causal: bool, biased: bool },
    Classifier(LinearShape),
}

/// A device that runs a model's operations, in the order in which they are called.
///
/// A call may return before its work is done; those that hand a value to the host wait. The same
/// calls on the same hardware give the same bits. An operation with no rows does nothing.
/// Buffers may start at any element, though a model starts every matrix on 16 bytes.
pub trait Backend: Any + Send {
    /// For people: the card's name, or the instruction set and thread count.
    fn description(&self) -> String;

    /// The format in which matrices are multiplied.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// The format of the buffers that [`ops`](crate::ops) calls *real*.
    fn compute_type(&self) -> Element {
        self.precision().into()
    }

    /// The device's whole memory, never what happens to be free. `None` for the host.
    fn memory_bytes(&self) -> Option<u64>;

    /// What [`Backend::reserve`] allocates for these limits.
    fn scratch_bytes(&self, limits: &Limits) -> u64;

    /// Makes room for operations within `limits`, which from then on allocate nothing.
    /// It is called before the first operation, and may be called again.
    fn reserve(&mut self, limits: &Limits) -> Result<()>;

    /// Fails if it gets one of these layers wrong. It follows [`Backend::reserve`], and is for a
    /// device whose libraries choose their code by the shape.
    fn check_layers(&mut self, _layers: &[LayerShape]) -> Result<()> {
        Ok(())
    }

    /// A zeroed buffer of `len` words, which starts on 64 bytes.
    fn allocate(&mut self, len: usize) -> Result<Buffer>;

    /// Likewise, of any element.
    fn allocate_as(&mut self, element: Element, len: usize) -> Result<Buffer> {
        let words = len.div_ceil(size_of::<u32>() / element.bytes());
        Ok(self.allocate(words)?.cast(element).prefix(len))
    }

    /// Copies all the bytes of `to`, converting nothing. The caller may reuse `from` at once.
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()>;

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()>;

    /// Returns once all earlier calls have done their work.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn zero(&mut self, buffer: &Buffer) -> Result<()>;

    fn gather_rows(&mut self, op: GatherRows<'_>) -> Result<()>;

    fn scatter_add_rows(&mut self, op: ScatterAddRows<'_>) -> Result<()>;

    /// Applies dropout in place to real `[rows, width]`. It is its own backward pass.
    fn dropout(&mut self, values: &Buffer, width: usize, dropout: Dropout<'_>) -> Result<()>;

    fn linear(&mut self, op: Linear<'_>) -> Result<()>;

    fn linear_backward(&mut self, op: LinearBackward<'_>) -> Result<()>;

    fn add_norm(&mut self, op: AddNorm<'_>) -> Result<()>;

    fn add_norm_backward(&mut self, op: AddNormBackward<'_>) -> Result<()>;

    fn attention(&mut self, op: Attention<'_>) -> Result<()>;

    fn attention_backward(&mut self, op: AttentionBackward<'_>) -> Result<()>;

    fn classify(&mut self, op: Classify<'_>) -> Result<()>;

    /// Rounds `f32` values to the nearest real, ties to even. Only 16-bit backends need it.
    fn narrow(&mut self, _from: &Buffer, _to: &Buffer) -> Result<()> {
        bail!("{} computes in f32 only", self.description())
    }

    /// Not finite if any element is not. Replicas must agree on it, so the bits are the same for
    /// any thread count, instruction set or card of one backend.
    fn sum_of_squares(&mut self, values: &Buffer) -> Result<f64>;

    /// Starts the work of [`Backend::summary`], without waiting.
    fn start_summary(&mut self, _grads: &Buffer, _totals: &Buffer) -> Result<()> {
        Ok(())
    }

    /// The [`Backend::sum_of_squares`] of `grads`, and a copy of `totals`, for one wait at most.
    /// It follows [`Backend::start_summary`] of the same buffers, with no other call between.
    fn summary(&mut self, grads: &Buffer, totals: &Buffer) -> Result<Summary> {
        let mut values = vec![0.0; totals.len()];
        self.download(totals, bytemuck::cast_slice_mut(&mut values))?;
        Ok(Summary { sum_of_squares: self.sum_of_squares(grads)?, totals: values })
    }

    /// Each operation is rounded on its own, never fused, so replicas stay identical.
    fn adam_update(&mut self, op: AdamUpdate<'_>) -> Result<()>;

    /// Likewise, and its sums have a fixed order.
    fn lamb_update(&mut self, op: LambUpdate<'_>) -> Result<()>;
}
