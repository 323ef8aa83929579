//! Collects a model's layers. A mistake is kept, and reported when the graph is finished.

use std::ops::Range;
use std::sync::Arc;

use coord_compute::ops::{LinearShape, Store};
use coord_compute::{LayerShape, Limits};

use super::host::{HostLayer, HostLoss};
use super::node::{Node, Place, Tensor};
use super::{Activation, Attention, Bounds, Capacity, Index, RowSet, Table, Value};
use crate::api::{Layer, Loss};
use crate::layers::{Classifier, Dense, DenseSpec, Embedding, LayerNorm, SelfAttention};
use crate::{Blueprint, DropoutSite, Init, Matrix};

/// The layers of a [`Model`](crate::api::Model), in the order of its forward pass.
///
/// A layer called `name` stores `name.weight` and `name.bias`. Matrices start from a normal
/// distribution of deviation 0.02. A layer that takes a [`Value`] itself, not a reference, works in
/// its memory.
pub struct Graph {
    /// Of the matrices declared from here on.
    pub(crate) init: Init,
    pub(crate) epsilon: f32,
    /// Whether files hold the matrices of dense layers as `[inputs, outputs]`.
    pub(crate) stores_transposed: bool,
    /// Whether the `stretches` share their memory.
    pub(crate) recomputes: bool,
    /// The nodes of each call of [`Graph::recomputable`].
    pub(super) stretches: Vec<Range<usize>>,
    open_stretch: Option<usize>,
    pub(super) blueprint: Blueprint,
    pub(super) capacity: Capacity,
    pub(super) tensors: Vec<Tensor>,
    pub(super) nodes: Vec<Node>,
    pub(super) bounds: Bounds,
    pub(super) limits: Limits,
    pub(super) layer_shapes: Vec<LayerShape>,
    /// The position bias's bucket for each distance.
    pub(super) buckets: Vec<u32>,
    pub(super) mistake: Option<String>,
    loss: Option<Arc<dyn Loss>>,
}

impl Graph {
    /// Stored as `name.weight`.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Table {
        self.require(rows > 0 && width > 0, || format!("the table {name} is empty"));
        Table(Embedding::new(&mut self.blueprint, name, rows.max(1), width.max(1), self.init))
    }

    /// The sum of one row of each table, for each token.
    pub fn embed(&mut self, terms: &[(Table, Index)]) -> Value {
        let width = terms.first().map_or(1, |(table, _)| table.0.shape()[1]);
        let agree = !terms.is_empty() && terms.iter().all(|(table, _)| table.0.shape()[1] == width);
        self.require(agree, || "embed needs tables of one width".into());
        let output = self.new_value("embed", RowSet::Tokens, width);
        for (&(Table(table), index), term) in terms.iter().zip(0..) {
            self.bounds.narrow(index, table.shape()[0]);
            let store = if term == 0 { Store::Overwrite } else { Store::Add };
            self.nodes.push(Node::Embed { table, index, store, output: output.0 });
        }
        output
    }

    /// `activation(input · weightᵀ + bias)`.
    pub fn dense(
        &mut self,
        name: &str,
        input: &Value,
        outputs: usize,
        activation: Option<Activation>,
    ) -> Value {
        self.fused_dense(&[name.to_owned()], input, outputs, activation)
    }

    /// Self-attention within each record. A row of `qkv` holds its query, key and value, in
    /// thirds, and the output is one third as wide.
    pub fn attention(&mut self, qkv: &Value, options: Attention) -> Value {
        let (input, Place { rows, .. }, width) = self.read(qkv);
        let Attention { heads, causal, dropout, position_bias } = options;
        self.require(heads > 0 && width.is_multiple_of(3 * heads), || {
            format!("attention cannot cut {width} columns into 3 parts for each of {heads} heads")
        });
        self.check_rate(dropout);
        let (head_size, capacity) = ((width / (3 * heads).max(1)).max(1), self.capacity.of(rows));
        self.limits.heads = self.limits.heads.max(heads);
        self.limits.head_size = self.limits.head_size.max(head_size);
        let (length, biased) = (self.capacity.tokens, position_bias.is_some());
        self.layer_shapes.push(LayerShape::Attention { heads, head_size, length, causal, biased });
        let layer = SelfAttention::new(&mut self.blueprint, heads, head_size, dropout, capacity)
            .with_scores(causal, position_bias);
        let output = self.value("attention", layer.room(), rows);
        self.tensors[output.0].is_kept = true;
        self.nodes.push(Node::Attention { layer, input, output: output.0 });
        output
    }

    /// LayerNorm, with an epsilon of 1e-5.
    pub fn norm(&mut self, name: &str, input: Value) -> Value {
        self.any_norm(name, input, None, None, None)
    }

    /// `LayerNorm(dropout(branch) + residual)`, with which a post-LayerNorm block ends.
    pub fn add_norm(&mut self, name: &str, branch: Value, dropout: f32, residual: &Value) -> Value {
        let site = self.site(dropout);
        self.any_norm(name, branch, Some(site), Some(residual), None)
    }

    /// How a pre-LayerNorm block begins: adds `dropout(branch)` to the residual `stream`, or starts
    /// one, and returns the LayerNorm of the new stream, and the new stream.
    pub fn pre_norm(
        &mut self,
        name: &str,
        branch: Value,
        dropout: f32,
        stream: Option<&Value>,
    ) -> (Value, Value) {
        let (site, Place { rows, matrix, .. }) = (self.site(dropout), self.tensors[branch.0].place);
        let sum = self.new_value(name, rows, matrix.width);
        (self.any_norm(name, branch, Some(site), stream, Some(sum.0)), sum)
    }

    /// Drops this share of the elements in training.
    pub fn dropout(&mut self, input: Value, rate: f32) -> Value {
        let (site, value) = (self.site(rate), self.own(input));
        self.nodes.push(Node::Dropout { site, value });
        Value(value)
    }

    /// A layer of one's own, whose parameters are stored as `name.weight`.
    pub fn layer(&mut self, name: &str, input: &Value, layer: impl Layer) -> Value {
        let (input, Place { rows, .. }, width) = self.read(input);
        let outputs = layer.output_width(width);
        self.require(outputs > 0, || format!("{name} has no outputs"));
        let output = self.new_value(name, rows, outputs.max(1));
        let layer = HostLayer::new(&mut self.blueprint, name, Box::new(layer), width);
        self.nodes.push(Node::Host { layer, input, output: output.0 });
        output
    }

    /// Marks the layers that `layers` adds as a stretch whose outputs `--recompute_activations` does
    /// not keep, but computes again for the backward pass. They can be read until the next such
    /// stretch begins.
    pub fn recomputable<T>(&mut self, layers: impl FnOnce(&mut Self) -> T) -> T {
        self.require(self.open_stretch.is_none(), || "it nests calls of recomputable".into());
        let (stretch, first) = (self.stretches.len(), self.nodes.len());
        self.stretches.push(first..first);
        self.open_stretch = Some(stretch);
        if self.recomputes {
            self.blueprint.begin_sharing();
        }
        let outputs = layers(self);
        self.blueprint.end_sharing();
        (self.open_stretch, self.stretches[stretch].end) = (None, self.nodes.len());
        outputs
    }

    /// Ends the model. Where the task asks for a prediction, the loss is given the logits
    /// `input · classesᵀ + name.bias`. The table may be the tokens' own.
    pub fn predict(&mut self, name: &str, input: &Value, classes: Table) {
        self.classify(Some(&format!("{name}.bias")), input, classes);
    }
}

impl Graph {
    pub(crate) fn new(capacity: Capacity, loss: Option<Arc<dyn Loss>>) -> Self {
        Self {
            init: Init::Normal(0.02),
            epsilon: 1e-5,
            stores_transposed: false,
            recomputes: false,
            stretches: Vec::new(),
            open_stretch: None,
            blueprint: Blueprint::default(),
            capacity,
            tensors: Vec::new(),
            nodes: Vec::new(),
            bounds: Bounds::default(),
            limits: capacity.limits(),
            layer_shapes: Vec::new(),
            buckets: Vec::new(),
            mistake: None,
            loss,
        }
    }

    /// Several dense layers over one input, computed as one, with their outputs side by side.
    pub(crate) fn fused_dense(
        &mut self,
        names: &[String],
        input: &Value,
        outputs: usize,
        activation: Option<Activation>,
    ) -> Value {
        let (input, Place { rows, .. }, inputs) = self.read(input);
        self.require(outputs > 0, || format!("{} has no outputs", names[0]));
        let spec = DenseSpec {
            inputs,
            outputs: outputs.max(1),
            activation: activation.map(Activation::operation),
            init: self.init,
            capacity: self.capacity.of(rows),
        };
        let shape =
            LinearShape { rows: spec.capacity, inputs, outputs: names.len() * spec.outputs };
        self.layer_shapes.push(LayerShape::Linear(shape, spec.activation));
        let layer = Dense::fused(&mut self.blueprint, names, spec);
        if self.stores_transposed {
            self.blueprint.store_transposed(layer.weight());
        }
        let output = self.value(&names[0], layer.room(), rows);
        self.nodes.push(Node::Dense { layer, input, output: output.0 });
        output
    }

    /// Gives `attention` a bias from `table`, of a row for each bucket and a column for each head.
    pub(crate) fn with_position_bias(
        &mut self,
        attention: Attention,
        table: Table,
        buckets: Vec<u32>,
    ) -> Attention {
        self.buckets = buckets;
        Attention { position_bias: Some(table.0.table()), ..attention }
    }

    /// Copies `rows` out of the rows of all tokens; or copies all of `input`, given its own rows.
    pub(crate) fn select(&mut self, input: &Value, rows: RowSet) -> Value {
        let (input, _, width) = self.read(input);
        let output = self.new_value(&self.tensors[input].name.clone(), rows, width);
        self.nodes.push(Node::Gather { input, output: output.0 });
        output
    }

    /// The two parts of [`RowSet::Selected`]. Each must be read by one dense layer and no other.
    pub(crate) fn split(&mut self, selected: Value) -> [Value; 2] {
        [RowSet::Predictions, RowSet::Firsts].map(|rows| {
            let whole = &self.tensors[selected.0];
            let place = Place { rows, is_part: true, ..whole.place };
            self.tensors.push(Tensor { place, whole: Some(selected.0), ..whole.clone() });
            Value(self.tensors.len() - 1)
        })
    }

    /// On [`RowSet::Firsts`] it predicts the next-sentence label.
    pub(crate) fn classify(&mut self, bias: Option<&str>, input: &Value, classes: Table) {
        if self.tensors[input.0].place.rows == RowSet::Tokens {
            let selected = self.select(input, RowSet::Predictions);
            return self.classify(bias, &selected, classes);
        }
        let (input, Place { rows, .. }, width) = self.read(input);
        let (weight, shape @ [count, expected]) = (classes.0.table(), classes.0.shape());
        self.require(width == expected, || {
            format!("predict is given rows of {width} and a table of width {expected}")
        });
        self.limits.classes = self.limits.classes.max(count);
        let product = LinearShape { rows: self.capacity.of(rows), inputs: width, outputs: count };
        self.layer_shapes.push(LayerShape::Classifier(product));
        let layer = match bias {
            Some(name) => Classifier::new(&mut self.blueprint, weight, name, shape),
            None => Classifier::unbiased(weight, shape),
        };
        let mut loss = None;
        self.bounds.has_pairs |= rows == RowSet::Firsts;
        if rows == RowSet::Predictions {
            self.require(self.bounds.labels.is_none(), || "it calls predict twice".into());
            self.bounds.labels = Some(count);
            if let Some(own) = self.loss.clone() {
                self.limits.width = self.limits.width.max(count);
                loss = Some(HostLoss::new(&mut self.blueprint, own, count, self.capacity.of(rows)));
            }
        }
        self.nodes.push(Node::Predict { layer, loss, input });
    }

    fn any_norm(
        &mut self,
        name: &str,
        input: Value,
        site: Option<DropoutSite>,
        residual: Option<&Value>,
        sum: Option<usize>,
    ) -> Value {
        let input = self.own(input);
        let Place { rows, matrix: Matrix { width, .. }, .. } = self.tensors[input].place;
        let residual = residual.map(|residual| {
            let (residual, _, other) = self.read(residual);
            self.require(other == width, || format!("{name} adds rows of {width} and of {other}"));
            residual
        });
        let capacity = self.capacity.of(rows);
        self.layer_shapes.push(LayerShape::Norm { width });
        let layer = LayerNorm::new(&mut self.blueprint, name, width, self.epsilon, capacity);
        let output = self.value(name, layer.room(), rows);
        self.nodes.push(Node::Norm { layer, site, input, residual, sum, output: output.0 });
        output
    }

    /// Notes that a layer needs `value` as it is, and returns its tensor, place and width.
    fn read(&mut self, value: &Value) -> (usize, Place, usize) {
        let Tensor { stretch, name, .. } = self.tensors[value.0].clone();
        self.require(stretch.is_none_or(|own| own + 1 == self.stretches.len()), || {
            format!("the output of {name} is recomputable, and is read after the next such stretch has begun")
        });
        let tensor = &mut self.tensors[value.0];
        tensor.is_kept = true;
        (value.0, tensor.place, tensor.place.matrix.width)
    }

    /// A tensor that may be overwritten: the value's own, unless a layer needs it, or it would be
    /// overwritten twice or not at all when a stretch is computed again.
    fn own(&mut self, value: Value) -> usize {
        let Tensor { is_kept, place, stretch, .. } = self.tensors[value.0];
        if is_kept || stretch != self.open_stretch {
            self.select(&value, place.rows).0
        } else {
            value.0
        }
    }

    fn new_value(&mut self, name: &str, rows: RowSet, width: usize) -> Value {
        let matrix = self.blueprint.matrix(self.capacity.of(rows), width);
        self.value(name, matrix, rows)
    }

    fn value(&mut self, name: &str, matrix: Matrix, rows: RowSet) -> Value {
        self.limits.width = self.limits.width.max(matrix.width);
        let place = Place { matrix, rows, is_part: false };
        let (name, stretch) = (name.into(), self.open_stretch);
        self.tensors.push(Tensor { name, place, whole: None, is_kept: false, stretch });
        Value(self.tensors.len() - 1)
    }

    fn site(&mut self, rate: f32) -> DropoutSite {
        self.check_rate(rate);
        self.blueprint.dropout(rate)
    }

    fn check_rate(&mut self, rate: f32) {
        self.require((0.0..1.0).contains(&rate), || format!("it has a dropout rate of {rate}"));
    }

    fn require(&mut self, condition: bool, mistake: impl FnOnce() -> String) {
        if !condition {
            self.mistake.get_or_insert_with(mistake);
        }
    }
}
