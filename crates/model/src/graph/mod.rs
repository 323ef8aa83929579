//! A model as a fixed list of nodes, from which its backward pass and its memory are planned.
//!
//! Each kind of node has a file in [`nodes`], with the method of [`Graph`] that adds it. This file
//! has what those methods share.

mod batch;
mod cache;
mod flops;
mod host;
mod inputs;
mod network;
mod nodes;
mod pass;
mod planner;
mod tensor;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coord_compute::{LayerShape, Limits};

pub use self::flops::FLOPS_OF_A_MULTIPLY_ADD;
use self::flops::Flops;
pub(crate) use self::inputs::{Capacity, RowSet};
use self::inputs::{Constant, DropoutSite};
pub use self::network::Network;
pub use self::nodes::{Activation, Attention, Index, Linear, Norm, Rotary, Table};
pub use self::pass::{Backward, Visit};
use self::pass::{Pass, Stage};
use self::planner::Planner;
use self::tensor::{Epilogue, Operand, Place, Tensor};
use crate::api::Loss;
use crate::bounds::Bounds;
use crate::{ArenaLayout, Declaration, Init, Parameter};

/// One step of a forward pass.
trait Node: Send {
    /// What a profile calls its forward pass and its backward pass.
    fn phases(&self) -> [&'static str; 2];

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()>;

    /// The weight matrices and tables that it uses, which a sharded rank has to gather for it.
    fn matrices(&self) -> Vec<Parameter> {
        Vec::new()
    }

    /// Whether it needs their values at this stage.
    fn reads_matrices(&self, _stage: Stage) -> bool {
        true
    }

    /// Tells the planner what the backward pass does with the gradient of each operand.
    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()>;

    /// It adds to the gradients of its parameters.
    fn backward(&self, pass: &mut Pass<'_>, backward: &mut Backward<'_>) -> Result<()>;
}

/// A layer's output: one row of numbers for each token.
#[must_use]
pub struct Value(Operand);

/// The layers of a [`Model`](crate::api::Model), in the order of its forward pass.
///
/// A layer called `name` stores `name.weight` and `name.bias`. Matrices start from a normal
/// distribution of deviation 0.02, unless [`Graph::set_init`] says otherwise. A layer that takes a [`Value`] itself, not a reference, works in
/// its memory.
pub struct Graph {
    /// Of the matrices declared from here on.
    init: Init,
    norm: Norm,
    /// Whether files hold the matrices of dense layers as `[inputs, outputs]`.
    pub(crate) stores_transposed: bool,
    capacity: Capacity,
    /// `None` for cross-entropy.
    loss: Option<Arc<dyn Loss>>,
    /// Whether the `stretches` share their memory.
    recomputes: bool,
    /// The nodes of each call of [`Graph::recomputable`].
    stretches: Vec<Range<usize>>,
    open_stretch: Option<usize>,
    nodes: Vec<Box<dyn Node>>,
    tensors: Vec<Tensor>,
    /// Their order keys the initial weights, so changing it changes every run.
    parameters: Vec<Declaration>,
    dropout_sites: u64,
    attention_layers: usize,
    constants: Vec<u32>,
    /// Whether a node copies a whole tensor, which it does by gathering rows 0, 1, 2 and so on.
    needs_identity: bool,
    arena: ArenaLayout,
    bounds: Bounds,
    limits: Limits,
    layer_shapes: Vec<LayerShape>,
    flops: Flops,
    /// The first one, which is reported when the graph is finished.
    mistake: Option<String>,
}

impl Graph {
    /// Marks the layers that `layers` adds as a stretch whose outputs `--recompute_activations` does
    /// not keep, but computes again for the backward pass. They can be read until the next such
    /// stretch begins.
    pub fn recomputable<T>(&mut self, layers: impl FnOnce(&mut Self) -> T) -> T {
        self.require(self.open_stretch.is_none(), || "it nests calls of recomputable".into());
        let stretch = self.stretches.len();
        self.stretches.push(self.nodes.len()..self.nodes.len());
        self.open_stretch = Some(stretch);
        if self.recomputes {
            self.arena.begin_sharing();
        }
        let outputs = layers(self);
        self.arena.end_sharing();
        self.open_stretch = None;
        self.stretches[stretch].end = self.nodes.len();
        outputs
    }

    /// How the tables and matrices start that are declared from here on.
    pub fn set_init(&mut self, init: Init) {
        self.init = init;
    }

    /// Has a launch refuse records of more tokens. A table of positions does that by itself.
    pub fn set_max_length(&mut self, tokens: usize) {
        self.bounds.length = tokens;
    }

    pub(crate) fn new(capacity: Capacity, loss: Option<Arc<dyn Loss>>, recomputes: bool) -> Self {
        Self {
            init: Init::Normal(0.02),
            norm: Norm::layer(1e-5),
            stores_transposed: false,
            capacity,
            loss,
            recomputes,
            stretches: Vec::new(),
            open_stretch: None,
            nodes: Vec::new(),
            tensors: Vec::new(),
            parameters: Vec::new(),
            dropout_sites: 0,
            attention_layers: 0,
            constants: Vec::new(),
            needs_identity: false,
            arena: ArenaLayout::default(),
            bounds: Bounds::default(),
            limits: capacity.limits(),
            layer_shapes: Vec::new(),
            flops: Flops::default(),
            mistake: None,
        }
    }

    fn push(&mut self, node: impl Node + 'static) {
        self.nodes.push(Box::new(node));
    }

    /// Weight decay applies unless the shape is a vector's.
    fn parameter(&mut self, name: String, shape: &[usize], init: Init) -> Parameter {
        self.declare(Declaration::new(vec![name], shape, init))
    }

    fn declare(&mut self, parameter: Declaration) -> Parameter {
        self.parameters.push(parameter);
        Parameter(self.parameters.len() - 1)
    }

    /// The order of the calls keys the masks, so changing it changes every run.
    fn dropout_site(&mut self, rate: f32) -> DropoutSite {
        self.require((0.0..1.0).contains(&rate), || format!("it has a dropout rate of {rate}"));
        self.dropout_sites += 1;
        DropoutSite { number: self.dropout_sites - 1, rate }
    }

    /// A small table, which goes to the device with every micro-batch.
    fn constant(&mut self, words: &[u32]) -> Constant {
        let start = self.constants.len();
        self.constants.extend(words);
        Constant { start, end: self.constants.len() }
    }

    /// An input that the node needs unchanged until its backward pass.
    fn read(&mut self, value: &Value) -> Operand {
        let tensor = &mut self.tensors[value.0.tensor];
        tensor.is_kept = true;
        tensor.readers += 1;
        if tensor.stretch.is_some_and(|own| own + 1 != self.stretches.len()) {
            self.mistake.get_or_insert(format!(
                "the output of {} is recomputable, and is read after the next such stretch has begun",
                tensor.name
            ));
        }
        value.0
    }

    /// A new tensor, which the layer `name` writes.
    fn output(&mut self, name: &str, rows: RowSet, width: usize) -> Operand {
        self.limits.width = self.limits.width.max(width);
        let matrix = self.arena.matrix(self.capacity.of(rows), width);
        let place = Place { matrix, rows, is_part: false };
        let stretch = self.open_stretch;
        self.add_tensor(Tensor {
            name: name.into(),
            place,
            whole: None,
            is_kept: false,
            stretch,
            epilogue: None,
            readers: 0,
        })
    }

    fn add_tensor(&mut self, tensor: Tensor) -> Operand {
        let operand = Operand::new(self.tensors.len(), tensor.place);
        self.tensors.push(tensor);
        operand
    }

    fn require(&mut self, condition: bool, mistake: impl FnOnce() -> String) {
        if !condition {
            self.mistake.get_or_insert_with(mistake);
        }
    }
}
