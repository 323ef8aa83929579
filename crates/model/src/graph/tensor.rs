//! What flows between nodes, and where it lies.

use coord_compute::ops::{Activation, Store};

use super::inputs::RowSet;
use crate::Parameter;
use crate::arena::Matrix;

/// Rows of activations, or of their gradients, in the arena.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub matrix: Matrix,
    pub rows: RowSet,
    /// Whether the matrix holds all of [`RowSet::Selected`], of which `rows` is a part.
    pub is_part: bool,
}

#[derive(Clone)]
pub(super) struct Tensor {
    /// Of the layer that makes it.
    pub name: String,
    pub place: Place,
    /// The tensor that it is a part of.
    pub whole: Option<usize>,
    /// Whether a node needs it unchanged.
    pub is_kept: bool,
    /// The number of the recomputable stretch that makes it.
    pub stretch: Option<usize>,
    /// If it is a dense layer's output as that layer left it, and has no gate.
    pub epilogue: Option<Epilogue>,
    pub readers: usize,
}

/// What follows a dense layer's product. The only reader of its output can do this part of the
/// layer's backward pass, while it has the gradient at hand.
#[derive(Clone, Copy)]
pub(super) struct Epilogue {
    pub bias: Option<Parameter>,
    /// With its argument.
    pub activation: Option<(Activation, Matrix)>,
}

/// A tensor as an input or output of one node.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    /// Its index among the graph's tensors.
    pub tensor: usize,
    pub place: Place,
    /// Where this node finds or puts the gradient, once the backward pass is planned.
    pub grad: Option<Place>,
    /// How this node writes an input's gradient.
    pub store: Store,
}

impl Operand {
    pub fn new(tensor: usize, place: Place) -> Self {
        Self { tensor, place, grad: None, store: Store::Overwrite }
    }

    pub fn rows(&self) -> RowSet {
        self.place.rows
    }

    pub fn width(&self) -> usize {
        self.place.matrix.width
    }
}
