//! Plans and runs the backward pass. A gradient lives only from the last reader of its tensor back
//! to the layer that made it, so a few rooms serve all layers in turn.

use anyhow::{Context as _, Result};
use coord_compute::ops::{ScatterAddRows, Store};

use super::node::{Node, Pass, Place, Tensor};
use super::{Capacity, scores};
use crate::{Backward, Blueprint, Matrix};

/// Where one node's gradients lie. A node that lacks one of the two has the other in its stead.
pub(super) struct Step {
    output: Place,
    input: Place,
    /// How `input` is written.
    store: Store,
    /// Of a pre-LayerNorm block's stream.
    sum: Option<Place>,
    /// Gradients that are then added to others, for tensors that several layers read.
    pub merges: Vec<(Place, Place)>,
}

#[derive(Clone, Copy)]
struct Grad {
    room: usize,
    place: Place,
}

struct Room {
    matrix: Matrix,
    is_free: bool,
}

struct Planner<'a> {
    blueprint: &'a mut Blueprint,
    capacity: Capacity,
    tensors: &'a [Tensor],
    rooms: Vec<Room>,
    /// For each tensor, what its readers have contributed so far.
    grads: Vec<Option<Grad>>,
    merges: Vec<(Place, Place)>,
    /// Rooms that are free once this step is done.
    spent: Vec<usize>,
}

/// One step for each node, the last node's first.
pub(super) fn plan(
    blueprint: &mut Blueprint,
    capacity: Capacity,
    tensors: &[Tensor],
    nodes: &[Node],
) -> Result<Vec<Step>> {
    let (rooms, merges, spent, grads) = (vec![], vec![], vec![], vec![None; tensors.len()]);
    let mut planner = Planner { blueprint, capacity, tensors, rooms, grads, merges, spent };
    nodes.iter().rev().map(|node| planner.step(node)).collect()
}

impl Planner<'_> {
    fn step(&mut self, node: &Node) -> Result<Step> {
        let (mut store, mut sum_grad) = (Store::Overwrite, None);
        let (output, input) = match *node {
            Node::Embed { store: Store::Add, output: value, .. } | Node::Dropout { value, .. } => {
                (self.grad(value)?.place, None)
            }
            Node::Embed { output, .. } => (self.spend(output)?, None),
            Node::Dense { input, output, .. } | Node::Gather { input, output } => {
                let place;
                (place, store) = self.accumulate(input);
                (self.spend(output)?, Some(place))
            }
            Node::Attention { input, output, .. } | Node::Host { input, output, .. } => {
                (self.spend(output)?, Some(self.contribute(input)))
            }
            Node::Norm { input, residual, sum, output, .. } => {
                let grad = self.grad(output)?;
                match residual {
                    Some(residual) => self.deliver(residual, grad),
                    None => self.spent.push(grad.room),
                }
                sum_grad = sum.and_then(|sum| self.spend(sum).ok());
                (grad.place, Some(self.contribute(input)))
            }
            Node::Predict { input, .. } => (self.contribute(input), None),
        };
        for room in self.spent.drain(..) {
            self.rooms[room].is_free = true;
        }
        let (input, merges) = (input.unwrap_or(output), std::mem::take(&mut self.merges));
        Ok(Step { output, input, store, sum: sum_grad, merges })
    }

    fn grad(&self, tensor: usize) -> Result<Grad> {
        let name = &self.tensors[tensor].name;
        self.grads[tensor].with_context(|| format!("the output of {name} never reaches predict"))
    }

    /// A tensor's whole gradient, for the last time.
    fn spend(&mut self, tensor: usize) -> Result<Place> {
        let grad = self.grad(tensor)?;
        self.spent.push(grad.room);
        Ok(grad.place)
    }

    /// Where a layer that can add to a gradient puts its share.
    fn accumulate(&mut self, tensor: usize) -> (Place, Store) {
        let Tensor { whole, place: own, .. } = self.tensors[tensor];
        match (whole, self.grads[tensor]) {
            (Some(whole), _) => {
                let matrix = self.accumulate(whole).0.matrix;
                (Place { matrix, ..own }, Store::Overwrite)
            }
            (None, Some(grad)) => (grad.place, Store::Add),
            (None, None) => (self.contribute(tensor), Store::Overwrite),
        }
    }

    /// Where a layer that overwrites puts its share.
    fn contribute(&mut self, tensor: usize) -> Place {
        let grad = self.take_room(self.tensors[tensor].place);
        self.deliver(tensor, grad);
        grad.place
    }

    fn deliver(&mut self, tensor: usize, share: Grad) {
        match self.grads[tensor] {
            Some(grad) => {
                self.merges.push((share.place, grad.place));
                self.spent.push(share.room);
            }
            None => self.grads[tensor] = Some(share),
        }
    }

    /// The smallest free room that is large enough, or else a new one.
    fn take_room(&mut self, like: Place) -> Grad {
        let (rows, width) = (self.capacity.of(like.rows), like.matrix.width);
        let len = |index: &usize| self.rooms[*index].matrix.rows;
        let fits = |index: &usize| self.rooms[*index].is_free && len(index) >= rows * width;
        let room = (0..self.rooms.len()).filter(fits).min_by_key(len).unwrap_or_else(|| {
            let matrix = self.blueprint.matrix(rows * width, 1);
            self.rooms.push(Room { matrix, is_free: true });
            self.rooms.len() - 1
        });
        self.rooms[room].is_free = false;
        Grad {
            room,
            place: Place { matrix: Matrix { rows, width, ..self.rooms[room].matrix }, ..like },
        }
    }
}

impl Pass<'_, '_> {
    pub fn backward(
        &mut self,
        node: &Node,
        step: &Step,
        backward: &mut Backward<'_>,
    ) -> Result<()> {
        let inputs = self.inputs;
        let [output_grad, input_grad] = &[step.output, step.input].map(|place| self.buffer(place));
        match *node {
            Node::Embed { table, index, .. } => {
                table.backward(self.context, inputs.indices(index), output_grad)?;
            }
            Node::Dense { ref layer, input, .. } => {
                let input = &self.value(input);
                layer.backward(self.context, input, output_grad, input_grad, step.store)?;
                // Whatever was declared after this layer is used only after it.
                (backward.finished)(layer.weight())?;
            }
            Node::Attention { ref layer, input, .. } => {
                let qkv = &self.value(input);
                layer.backward(self.context, inputs.attended(), qkv, output_grad, input_grad)?;
            }
            Node::Norm { ref layer, site, input, .. } => {
                let rows = inputs.rows(self.row_set(input));
                let dropout = site.and_then(|site| rows.dropout(site));
                let (input, sum_grad) = (&self.value(input), step.sum.map(|it| self.buffer(it)));
                let sum_grad = sum_grad.as_ref();
                layer.backward(self.context, input, dropout, output_grad, sum_grad, input_grad)?;
            }
            Node::Dropout { site, .. } => self.drop_out(site, step.output)?,
            Node::Gather { .. } => {
                if step.store == Store::Overwrite {
                    self.context.backend.zero(input_grad)?;
                }
                self.context.backend.scatter_add_rows(ScatterAddRows {
                    width: step.input.matrix.width,
                    input: output_grad,
                    indices: &inputs.among(step.output.rows, step.input.rows),
                    table: input_grad,
                })?;
            }
            Node::Host { ref layer, input, .. } => {
                layer.backward(self.context, &self.value(input), output_grad, input_grad)?;
            }
            Node::Predict { ref layer, ref loss, input } => {
                let rows = self.row_set(input);
                let scale = scores::scale_of(rows, backward.counts) as f32;
                self.predict(layer, loss.as_ref(), input, Some((scale, input_grad)))?;
            }
        }
        step.merges.iter().try_for_each(|&(share, grad)| self.gather(share, grad, Store::Add))
    }
}
