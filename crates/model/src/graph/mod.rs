//! A model as a fixed list of layers, from which its backward pass and its memory are planned.

mod backward;
mod batch;
mod builder;
mod host;
mod inputs;
mod network;
mod node;
mod scores;

use coord_compute::ops;

pub(crate) use self::batch::Bounds;
pub use self::builder::Graph;
pub(crate) use self::inputs::{Capacity, RowSet};
pub(crate) use self::network::Network;
pub(crate) use self::scores::Scores;
use crate::Parameter;
use crate::layers::Embedding;

/// A layer's output: one row of numbers for each token.
#[must_use]
pub struct Value(usize);

/// A matrix of learned rows.
#[derive(Clone, Copy)]
pub struct Table(Embedding);

impl Table {
    /// The same table, whose index 0 picks row `rows`.
    pub(crate) fn skipping(self, rows: usize) -> Self {
        Self(self.0.skipping(rows))
    }
}

/// What picks a token's row of a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    Token,
    Position,
    /// 1 in the second sentence of a pair, and otherwise 0.
    Segment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    Gelu,
    /// GELU's approximation by tanh, as in Google's BERT and GPT-2.
    GeluTanh,
    Relu,
    Tanh,
}

impl Activation {
    fn operation(self) -> ops::Activation {
        match self {
            Self::Gelu => ops::Activation::GeluErf,
            Self::GeluTanh => ops::Activation::GeluTanh,
            Self::Relu => ops::Activation::Relu,
            Self::Tanh => ops::Activation::Tanh,
        }
    }
}

/// The options of [`Graph::attention`].
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    heads: usize,
    causal: bool,
    dropout: f32,
    position_bias: Option<Parameter>,
}

impl Attention {
    /// Each token attends to its whole record, with no dropout.
    pub fn new(heads: usize) -> Self {
        Self { heads, causal: false, dropout: 0.0, position_bias: None }
    }

    /// Keeps each token from those after it.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Drops this share of the probabilities in training.
    #[must_use]
    pub fn dropout(self, rate: f32) -> Self {
        Self { dropout: rate, ..self }
    }
}
