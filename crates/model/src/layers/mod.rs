//! Layers with an explicit forward and backward pass.
//!
//! A layer declares its parameters and activations in a [`Blueprint`](crate::Blueprint), and keeps
//! in the arena what its backward pass needs. Where a constructor takes `capacity`, that is the
//! most rows that the layer will be given. Gradients of parameters are added to.

mod attention;
mod classifier;
mod dense;
mod embedding;
mod norm;

pub use attention::{Attended, SelfAttention};
pub use classifier::{Classifier, Labels};
pub use dense::{Dense, DenseSpec};
pub use embedding::Embedding;
pub use norm::LayerNorm;
