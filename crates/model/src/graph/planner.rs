//! Finds memory for the gradients, from the last node to the first. A gradient lives only from the
//! last reader of its tensor back to the node that made it, so a few buffers serve all nodes in turn.

use anyhow::{Context, Result};
use coord_compute::LayerShape;
use coord_compute::ops::Store;

use super::inputs::Capacity;
use super::tensor::{Epilogue, Operand, Place, Tensor};
use crate::Parameter;
use crate::arena::{ArenaLayout, Matrix};

/// After a node's backward pass, its `share` of a gradient is added to the `total`. That is needed
/// where several nodes read one tensor.
pub(super) struct Merge {
    pub share: Place,
    pub total: Place,
}

#[derive(Clone, Copy)]
struct Grad {
    buffer: usize,
    place: Place,
}

struct GradBuffer {
    /// Of one column.
    matrix: Matrix,
    is_free: bool,
}

pub(super) struct Planner<'a> {
    arena: &'a mut ArenaLayout,
    capacity: Capacity,
    tensors: &'a [Tensor],
    buffers: Vec<GradBuffer>,
    /// For each tensor, what its readers have contributed so far.
    grads: Vec<Option<Grad>>,
    /// The tensors whose reader goes back through their [`Epilogue`].
    taken_over: Vec<usize>,
    /// Of the nodes whose code depends on the plan, the last one's first.
    pub layer_shapes: Vec<LayerShape>,
    merges: Vec<Merge>,
    /// Buffers that are free once this node is done.
    spent: Vec<usize>,
}

impl<'a> Planner<'a> {
    pub fn new(arena: &'a mut ArenaLayout, capacity: Capacity, tensors: &'a [Tensor]) -> Self {
        let grads = vec![None; tensors.len()];
        Self {
            arena,
            capacity,
            tensors,
            grads,
            buffers: vec![],
            taken_over: vec![],
            layer_shapes: vec![],
            merges: vec![],
            spent: vec![],
        }
    }

    /// The node is the last to need this output's gradient, and may overwrite it.
    pub fn consume(&mut self, output: &mut Operand) -> Result<()> {
        let grad = self.find(output)?;
        self.spent.push(grad.buffer);
        Ok(())
    }

    /// The node turns this output's gradient, in place, into its share of that of `input`.
    pub fn pass_on(&mut self, output: &mut Operand, input: Operand) -> Result<()> {
        let grad = self.find(output)?;
        if input.tensor != output.tensor {
            self.deliver(input.tensor, grad);
        }
        Ok(())
    }

    /// The node writes its share of this input's gradient, and cannot add to what is there.
    pub fn overwrite(&mut self, input: &mut Operand) {
        input.grad = Some(self.new_share(input.tensor));
    }

    /// The node writes its share of this input's gradient as [`Operand::store`] then says.
    pub fn accumulate(&mut self, input: &mut Operand) {
        let whole = self.tensors[input.tensor].whole;
        let tensor = whole.unwrap_or(input.tensor);
        let so_far = self.grads[tensor];
        let matrix = so_far.map_or_else(|| self.new_share(tensor), |grad| grad.place).matrix;
        input.grad = Some(Place { matrix, ..input.place });
        // Each part of a tensor has one reader.
        if so_far.is_some() && whole.is_none() {
            input.store = Store::Add;
        }
    }

    /// The node goes back through the activation that made this input, and the bias before it, if
    /// it is given them.
    pub fn take_activation(&mut self, input: Operand) -> Option<Epilogue> {
        self.take_over(input, true)
    }

    /// Likewise for a bias with no activation.
    pub fn take_bias(&mut self, input: Operand) -> Option<Parameter> {
        self.take_over(input, false)?.bias
    }

    fn take_over(&mut self, input: Operand, is_activated: bool) -> Option<Epilogue> {
        let Tensor { epilogue, readers, .. } = self.tensors[input.tensor];
        epilogue
            .filter(|it| readers <= 1 && it.activation.is_some() == is_activated)
            .inspect(|_| self.taken_over.push(input.tensor))
    }

    pub fn is_taken_over(&self, output: Operand) -> bool {
        self.taken_over.contains(&output.tensor)
    }

    /// Returns what must follow the node's backward pass.
    pub fn end_node(&mut self) -> Vec<Merge> {
        for buffer in self.spent.drain(..) {
            self.buffers[buffer].is_free = true;
        }
        std::mem::take(&mut self.merges)
    }

    fn find(&self, output: &mut Operand) -> Result<Grad> {
        let name = &self.tensors[output.tensor].name;
        let grad = self.grads[output.tensor]
            .with_context(|| format!("the output of {name} never reaches predict"))?;
        output.grad = Some(grad.place);
        Ok(grad)
    }

    fn new_share(&mut self, tensor: usize) -> Place {
        let grad = self.take_buffer(self.tensors[tensor].place);
        self.deliver(tensor, grad);
        grad.place
    }

    fn deliver(&mut self, tensor: usize, share: Grad) {
        match self.grads[tensor] {
            Some(total) => {
                self.merges.push(Merge { share: share.place, total: total.place });
                self.spent.push(share.buffer);
            }
            None => self.grads[tensor] = Some(share),
        }
    }

    /// The smallest free buffer that is large enough, or else a new one.
    fn take_buffer(&mut self, like: Place) -> Grad {
        let rows = self.capacity.of(like.rows);
        let width = like.matrix.width;
        let len = |index: &usize| self.buffers[*index].matrix.rows;
        let fits = |index: &usize| self.buffers[*index].is_free && len(index) >= rows * width;
        let buffer = (0..self.buffers.len()).filter(fits).min_by_key(len).unwrap_or_else(|| {
            let matrix = self.arena.matrix(rows * width, 1);
            self.buffers.push(GradBuffer { matrix, is_free: true });
            self.buffers.len() - 1
        });
        self.buffers[buffer].is_free = false;
        let matrix = self.buffers[buffer].matrix.reshaped(rows, width);
        Grad { buffer, place: Place { matrix, ..like } }
    }
}
