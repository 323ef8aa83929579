//! What a node computes with.

use anyhow::Result;
use coord_compute::ops::{GatherRows, Store};
use coord_compute::{Backend, Buffer};

use super::cache::KeyValueCache;
use super::inputs::Inputs;
use super::tensor::{Operand, Place};
use crate::arena::Matrix;
use crate::{Arena, Parameter, Parameters, Profiler};

/// When a node is run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The forward pass, with no backward pass to follow.
    Inference,
    Forward,
    Recomputation,
    Backward,
}

/// The weight matrices and tables that one run of a node uses. All other parameters are small.
pub struct Visit {
    pub reads: Vec<Parameter>,
    /// Those whose gradients it adds to.
    pub writes: Vec<Parameter>,
}

/// What training needs beyond evaluation.
pub struct Backward<'a> {
    /// Derived from the seed and the step.
    pub dropout_key: u64,
    /// The [counts](crate::scores) of the whole global batch.
    pub counts: &'a [u64],
    /// What a loss multiplies its gradients by, to keep them within the range of `fp16`.
    pub loss_scale: f32,
    /// The weight of z-loss, which changes the gradients and not the totals.
    pub z_loss: f32,
    /// To be called with a weight matrix once this pass is done with its gradient, and with those
    /// of all matrices declared after it. Calling it lets the all-reduce start early.
    pub finished: &'a mut dyn FnMut(Parameter) -> Result<()>,
    pub profiler: &'a mut Profiler,
}

/// One micro-batch on its way through the nodes.
pub(super) struct Pass<'a> {
    pub backend: &'a mut dyn Backend,
    pub weights: &'a mut dyn Parameters,
    pub arena: &'a Arena,
    pub inputs: &'a Inputs<'a>,
    /// While a text is generated, the micro-batch goes on from the tokens in here.
    pub cache: Option<&'a mut KeyValueCache>,
}

impl Pass<'_> {
    pub fn value(&self, operand: Operand) -> Buffer {
        self.buffer(operand.place)
    }

    pub fn grad(&self, operand: Operand) -> Buffer {
        self.buffer(operand.grad.expect("the node's plan_backward names this operand"))
    }

    /// How many rows the operand has in this micro-batch.
    pub fn row_count(&self, operand: Operand) -> usize {
        self.inputs.range(operand.rows()).len()
    }

    /// A node's own matrix, with a row for each of the operand's.
    pub fn saved(&self, matrix: Matrix, like: Operand) -> Buffer {
        self.arena.rows(matrix, self.row_count(like))
    }

    /// Copies or adds the rows that `to` has.
    pub fn gather(&mut self, from: Place, to: Place, store: Store) -> Result<()> {
        self.backend.gather_rows(GatherRows {
            width: to.matrix.width,
            table: &self.buffer(from),
            indices: &self.inputs.among(to.rows, from.rows),
            output: &self.buffer(to),
            store,
        })
    }

    fn buffer(&self, place: Place) -> Buffer {
        let rows = self.inputs.range(place.rows);
        let rows = if place.is_part { rows } else { 0..rows.len() };
        let width = place.matrix.width;
        self.arena.rows(place.matrix, rows.end).slice(rows.start * width..rows.end * width)
    }
}
