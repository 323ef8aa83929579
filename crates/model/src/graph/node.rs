//! The steps of a forward pass, and where their inputs and outputs lie.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{GatherRows, Store};

use super::host::{HostLayer, HostLoss};
use super::inputs::Inputs;
use super::{Index, RowSet, scores};
use crate::layers::{Classifier, Dense, Embedding, LayerNorm, SelfAttention};
use crate::{Context, DropoutSite, Matrix, Work};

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
    /// Whether a layer needs it unchanged.
    pub is_kept: bool,
    /// The number of the [recomputable](super::Graph::recomputable) stretch that makes it.
    pub stretch: Option<usize>,
}

/// Inputs and outputs are indices of tensors.
pub(super) enum Node {
    Embed {
        table: Embedding,
        index: Index,
        store: Store,
        output: usize,
    },
    Dense {
        layer: Dense,
        input: usize,
        output: usize,
    },
    Attention {
        layer: SelfAttention,
        input: usize,
        output: usize,
    },
    Norm {
        layer: LayerNorm,
        site: Option<DropoutSite>,
        input: usize,
        residual: Option<usize>,
        sum: Option<usize>,
        output: usize,
    },
    /// In place.
    Dropout {
        site: DropoutSite,
        value: usize,
    },
    Gather {
        input: usize,
        output: usize,
    },
    Host {
        layer: HostLayer,
        input: usize,
        output: usize,
    },
    /// Its forward and backward passes are one, so in training it waits for the backward pass.
    Predict {
        layer: Classifier,
        loss: Option<HostLoss>,
        input: usize,
    },
}

impl Node {
    /// That of its forward pass, and that of its backward pass.
    pub fn work(&self) -> [Work; 2] {
        match self {
            Self::Embed { .. } => [Work::Embedding; 2],
            Self::Dense { .. } => [Work::DenseForward, Work::DenseBackward],
            Self::Attention { .. } => [Work::AttentionForward, Work::AttentionBackward],
            Self::Norm { .. } => [Work::NormForward, Work::NormBackward],
            Self::Dropout { .. } | Self::Gather { .. } => [Work::Rows; 2],
            Self::Host { .. } => [Work::OwnLayers; 2],
            Self::Predict { .. } => [Work::Loss; 2],
        }
    }
}

/// One micro-batch on its way through the nodes.
pub(super) struct Pass<'a, 'b> {
    pub context: &'a mut Context<'b>,
    pub inputs: &'a Inputs<'a>,
    pub tensors: &'a [Tensor],
}

impl Pass<'_, '_> {
    pub fn forward(&mut self, node: &Node) -> Result<()> {
        let inputs = self.inputs;
        match *node {
            Node::Embed { table, index, store, output } => {
                table.forward(self.context, inputs.indices(index), &self.value(output), store)
            }
            Node::Dense { ref layer, input, .. } => {
                layer.forward(self.context, &self.value(input)).map(drop)
            }
            Node::Attention { ref layer, input, .. } => {
                layer.forward(self.context, inputs.attended(), &self.value(input)).map(drop)
            }
            Node::Norm { ref layer, site, input, residual, sum, .. } => {
                let rows = inputs.rows(self.row_set(input));
                let dropout = site.and_then(|site| rows.dropout(site));
                let [residual, sum] = [residual, sum].map(|it| it.map(|it| self.value(it)));
                let input = self.value(input);
                layer.forward(self.context, &input, dropout, residual.as_ref(), sum.as_ref())?;
                Ok(())
            }
            Node::Dropout { site, value } => self.drop_out(site, self.tensors[value].place),
            Node::Gather { input, output } => {
                self.gather(self.tensors[input].place, self.tensors[output].place, Store::Overwrite)
            }
            Node::Host { ref layer, input, output } => {
                layer.forward(self.context, &self.value(input), &self.value(output))
            }
            Node::Predict { .. } if inputs.is_training() => Ok(()),
            Node::Predict { ref layer, ref loss, input } => {
                self.predict(layer, loss.as_ref(), input, None)
            }
        }
    }

    /// `backward` is the loss's scale, and room for the input's gradient.
    pub fn predict(
        &mut self,
        layer: &Classifier,
        loss: Option<&HostLoss>,
        input: usize,
        backward: Option<(f32, &Buffer)>,
    ) -> Result<()> {
        let (rows, input) = (self.row_set(input), &self.value(input));
        let labels = self.inputs.labels(rows);
        let totals = &self.context.weights.totals().slice(scores::totals_of(rows));
        match loss {
            Some(loss) => loss.compute(self.context, layer, input, labels, totals, backward),
            None => layer.compute(self.context, input, labels, totals, backward),
        }
    }

    pub fn drop_out(&mut self, site: DropoutSite, place: Place) -> Result<()> {
        let (rows, values) = (self.inputs.rows(place.rows), self.buffer(place));
        let Some(dropout) = rows.dropout(site) else { return Ok(()) };
        self.context.backend.dropout(&values, place.matrix.width, dropout)
    }

    pub fn gather(&mut self, from: Place, to: Place, store: Store) -> Result<()> {
        let (table, output) = (&self.buffer(from), &self.buffer(to));
        let (width, indices) = (to.matrix.width, &self.inputs.among(to.rows, from.rows));
        self.context.backend.gather_rows(GatherRows { width, table, indices, output, store })
    }

    pub fn row_set(&self, tensor: usize) -> RowSet {
        self.tensors[tensor].place.rows
    }

    pub fn value(&self, tensor: usize) -> Buffer {
        self.buffer(self.tensors[tensor].place)
    }

    pub fn buffer(&self, place: Place) -> Buffer {
        let rows = self.inputs.range(place.rows);
        let rows = if place.is_part { rows } else { 0..rows.len() };
        let width = place.matrix.width;
        self.context.rows(place.matrix, rows.end).slice(rows.start * width..rows.end * width)
    }
}
