//! The arguments of each operation. Matrices are row-major, and every buffer has exactly the
//! length of its stated shape. An output overlaps nothing else. Gradients of parameters are added
//! to, so that micro-batches accumulate; other outputs are overwritten unless they say otherwise.
//!
//! A *real* buffer holds the backend's [`compute_type`](crate::Backend::compute_type): activations,
//! their gradients, and the working copy of weight matrices and linear biases. Gradients of
//! parameters, statistics and totals are `f32`, and so are all sums within an operation.

pub use crate::update::{AdamUpdate, LambUpdate, Summary};
use crate::{Buffer, Dropout};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    GeluErf,
    GeluTanh,
    Relu,
    Tanh,
}

/// Whether an output replaces what its buffer holds or is added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}

/// `output[r] = table[indices[r]]`. `table` and `output` are real.
#[derive(Clone, Copy)]
pub struct GatherRows<'a> {
    pub width: usize,
    /// `[any, width]`
    pub table: &'a Buffer,
    /// `u32 [rows]`
    pub indices: &'a Buffer,
    /// `[rows, width]`
    pub output: &'a Buffer,
    pub store: Store,
}

/// `table[indices[r]] += input[r]`. Indices may repeat. `input` is real. `table` is `f32` if it is
/// a parameter's gradient, and real if it is an activation's: its [`Buffer::element`] tells.
#[derive(Clone, Copy)]
pub struct ScatterAddRows<'a> {
    pub width: usize,
    /// `[rows, width]`
    pub input: &'a Buffer,
    /// `u32 [rows]`
    pub indices: &'a Buffer,
    /// `[any, width]`
    pub table: &'a Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinearShape {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
}

/// `output = activation(input · weightᵀ + bias)`. Every buffer is real.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub shape: LinearShape,
    /// `[rows, inputs]`
    pub input: &'a Buffer,
    /// `[outputs, inputs]`
    pub weight: &'a Buffer,
    /// `[outputs]`
    pub bias: &'a Buffer,
    /// The activation, and `[rows, outputs]` that receives its argument.
    pub activation: Option<(Activation, &'a Buffer)>,
    /// `[rows, outputs]`
    pub output: &'a Buffer,
}

/// `weight_grad` and `bias_grad` are `f32`; the rest is real.
#[derive(Clone, Copy)]
pub struct LinearBackward<'a> {
    pub shape: LinearShape,
    pub input: &'a Buffer,
    pub weight: &'a Buffer,
    /// As the forward pass left it.
    pub activation: Option<(Activation, &'a Buffer)>,
    /// Used as scratch when there is an activation.
    pub output_grad: &'a Buffer,
    pub input_grad: &'a Buffer,
    pub input_grad_store: Store,
    pub weight_grad: &'a Buffer,
    pub bias_grad: &'a Buffer,
}

/// `output = LayerNorm(dropout(input) + residual)`. `gain`, `bias` and `inverse_deviation` are
/// `f32`; the rest is real.
#[derive(Clone, Copy)]
pub struct AddNorm<'a> {
    pub width: usize,
    pub epsilon: f32,
    /// `[rows, width]`. It is overwritten with the normalised rows, before gain and bias.
    pub input: &'a Buffer,
    pub dropout: Option<Dropout<'a>>,
    /// `[rows, width]`
    pub residual: Option<&'a Buffer>,
    /// `[rows, width]`, receives `dropout(input) + residual`: the stream of a pre-LayerNorm model.
    pub sum: Option<&'a Buffer>,
    /// `[width]`
    pub gain: &'a Buffer,
    /// `[width]`
    pub bias: &'a Buffer,
    /// `[rows]`, receives `1 / √(variance + epsilon)`.
    pub inverse_deviation: &'a Buffer,
    /// `[rows, width]`
    pub output: &'a Buffer,
}

/// `normalised`, `grad` and `input_grad` are real; the rest is `f32`.
#[derive(Clone, Copy)]
pub struct AddNormBackward<'a> {
    pub width: usize,
    /// What the forward pass left in its `input`.
    pub normalised: &'a Buffer,
    pub inverse_deviation: &'a Buffer,
    pub dropout: Option<Dropout<'a>>,
    pub gain: &'a Buffer,
    /// Comes in as the output's gradient and leaves as the residual's.
    pub grad: &'a Buffer,
    /// What reaches the forward pass's `sum` from its later readers. It is added to `grad`.
    pub sum_grad: Option<&'a Buffer>,
    /// The residual's gradient with the dropout mask applied.
    pub input_grad: &'a Buffer,
    pub gain_grad: &'a Buffer,
    pub bias_grad: &'a Buffer,
}

/// Sequences that lie one after another, without padding. None is empty.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    /// The first row of each sequence, then the row count.
    pub starts: &'a [u32],
    /// `u32`: the same numbers, on the device.
    pub device_starts: &'a Buffer,
}

/// A learned term of each score, chosen by the head and by how far the key is from the query.
#[derive(Clone, Copy)]
pub struct PositionBias<'a> {
    /// `f32 [buckets, heads]`, with at most [`Self::MAX_BUCKETS`] rows.
    pub table: &'a Buffer,
    /// `u32 [2 · reach + 1]`: the row of `table` for each `key − query` from `−reach` to `reach`.
    /// A greater distance takes the entry at its end.
    pub buckets: &'a Buffer,
}

impl PositionBias<'_> {
    pub const MAX_BUCKETS: usize = 64;

    /// Where `buckets` holds the entry for this query and key.
    #[inline]
    pub fn entry(reach: usize, query: usize, key: usize) -> usize {
        (key + reach).saturating_sub(query).min(2 * reach)
    }
}

/// `output = dropout(softmax(query · keyᵀ / √head_size + position_bias)) · value`, for each
/// sequence and head. `qkv` and `output` are real, and `log_sum_exp` is `f32`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    pub head_size: usize,
    pub sequences: Sequences<'a>,
    /// Whether a query is kept from the keys after it.
    pub causal: bool,
    pub position_bias: Option<PositionBias<'a>>,
    /// `[rows, 3, heads, head_size]`: query, key and value.
    pub qkv: &'a Buffer,
    /// A query's row and its head choose the mask.
    pub dropout: Option<Dropout<'a>>,
    /// `[heads, rows]`, receives the log-sum-exp of each query's scaled and biased scores.
    pub log_sum_exp: &'a Buffer,
    /// `[rows, heads, head_size]`
    pub output: &'a Buffer,
}

/// The probabilities are computed again, not stored. Both gradients are real.
#[derive(Clone, Copy)]
pub struct AttentionBackward<'a> {
    /// The forward pass's arguments; its outputs are read here.
    pub forward: Attention<'a>,
    pub output_grad: &'a Buffer,
    pub qkv_grad: &'a Buffer,
    /// `f32 [buckets, heads]`, given exactly when there is a position bias.
    pub position_bias_grad: Option<&'a Buffer>,
}

/// A linear layer and softmax cross-entropy, forward and backward at once, so that a backend need
/// never hold all the logits. `shape.outputs` counts the classes. `input`, `weight` and `bias` are
/// real; `row_weights` and `totals` are `f32`.
#[derive(Clone, Copy)]
pub struct Classify<'a> {
    pub shape: LinearShape,
    /// `[rows, inputs]`
    pub input: &'a Buffer,
    /// `[outputs, inputs]`
    pub weight: &'a Buffer,
    /// `[outputs]`
    pub bias: Option<&'a Buffer>,
    /// `u32 [rows]`
    pub labels: &'a Buffer,
    /// `[rows]`, how much each row counts.
    pub row_weights: &'a Buffer,
    /// `[2]`, added to: `Σ row_weight · nll`, and `Σ row_weight` over the rows whose label is the
    /// first of their largest logits.
    pub totals: &'a Buffer,
    /// `None` when evaluating.
    pub grads: Option<ClassifyGrads<'a>>,
}

/// The gradients of `scale · Σ row_weight · nll`. `input_grad` is real; the others are `f32`.
/// `scale` includes the loss scale, so it applies before anything is rounded to 16 bits.
#[derive(Clone, Copy)]
pub struct ClassifyGrads<'a> {
    pub scale: f32,
    pub input_grad: &'a Buffer,
    pub weight_grad: &'a Buffer,
    /// Given exactly when there is a bias.
    pub bias_grad: Option<&'a Buffer>,
}
