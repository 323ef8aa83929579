//! One file for each kind of node: the methods of [`Graph`](super::Graph) that add it, and its
//! [`Node`](super::Node).

mod attention;
mod dense;
mod dropout;
mod embed;
mod host_layer;
mod norm;
mod predict;
mod rotary;
mod select;

pub use attention::Attention;
pub use dense::{Activation, Linear};
pub use embed::{Index, Table};
pub use norm::Norm;
pub use rotary::Rotary;
