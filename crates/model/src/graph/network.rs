//! A finished graph with its task: from stored records to gradients.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coord_compute::{LayerShape, Limits};
use coord_job::random::derive;
use xxhash_rust::xxh3::xxh3_64;

use super::backward::{self, Step};
use super::batch::Batch;
use super::inputs::Uploader;
use super::node::{Node, Pass, Tensor};
use super::{Bounds, Graph, scores};
use crate::api::{self, Example, Record};
use crate::{ArenaLen, Backward, Context, Layout, Model, Work};

pub(crate) struct Network {
    pub layout: Layout,
    pub bounds: Bounds,
    /// Stretches of nodes that keep their outputs in the same memory, in turn.
    pub recomputed: Vec<Range<usize>>,
    limits: Limits,
    layer_shapes: Vec<LayerShape>,
    arena_len: ArenaLen,
    tensors: Vec<Tensor>,
    nodes: Vec<Node>,
    steps: Vec<Step>,
    task: Arc<dyn api::Task>,
    /// `None` in evaluation.
    mask_key: Option<u64>,
    example: Example,
    batch: Batch,
    uploader: Uploader,
}

impl Network {
    pub fn new(graph: Graph, task: Arc<dyn api::Task>) -> Result<Self> {
        let Graph { mut blueprint, capacity, tensors, nodes, bounds, limits, buckets, .. } = graph;
        if let Some(mistake) = graph.mistake {
            bail!(mistake);
        }
        ensure!(bounds.labels.is_some(), "it never calls predict");
        let (layout, mut names) = (blueprint.layout(), BTreeSet::new());
        if let Some(second) = layout.tensors().iter().find(|tensor| !names.insert(&tensor.name)) {
            bail!("two of its tensors are named {}", second.name);
        }
        let steps = backward::plan(&mut blueprint, capacity, &tensors, &nodes)?;
        let copies = |node: &Node| {
            matches!(*node, Node::Gather { input, output }
                if tensors[input].place.rows == tensors[output].place.rows)
        };
        let needs_identity =
            nodes.iter().any(copies) || steps.iter().any(|step| !step.merges.is_empty());
        let mut recomputed = graph.stretches;
        recomputed.retain(|stretch| graph.recomputes && !stretch.is_empty());
        let (most_tokens, most_predictions) = (capacity.tokens, capacity.predictions);
        Ok(Self {
            uploader: Uploader::new(&mut blueprint, capacity, buckets, needs_identity),
            arena_len: blueprint.arena_len(),
            example: Example { most_tokens, most_predictions, ..Example::default() },
            batch: Batch::default(),
            mask_key: None,
            recomputed,
            layout,
            bounds,
            limits,
            layer_shapes: graph.layer_shapes,
            tensors,
            nodes,
            steps,
            task,
        })
    }
}

impl Model for Network {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn layer_shapes(&self) -> &[LayerShape] {
        &self.layer_shapes
    }

    fn arena_len(&self) -> ArenaLen {
        self.arena_len
    }

    fn clear(&mut self) {
        self.batch.clear();
        self.mask_key = None;
    }

    fn key_masks(&mut self, key: u64) {
        self.mask_key = Some(key);
    }

    fn push(&mut self, slot: u32, record: &[u8], counts: &mut [u64]) -> Result<u64> {
        let key = self.mask_key.map_or_else(|| xxh3_64(record), |key| derive(key, slot.into()));
        self.example.clear();
        self.task.example(&mut Record::new(record, key), &mut self.example)?;
        self.bounds.check(&self.example)?;
        scores::count(counts, &self.example);
        self.batch.push(slot, &self.example);
        Ok(self.example.tokens.len() as u64)
    }

    fn compute(
        &mut self,
        context: &mut Context<'_>,
        records: Range<usize>,
        backward: Option<Backward<'_>>,
    ) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let dropout_key = backward.as_ref().map(|backward| backward.dropout_key);
        let inputs = &self.uploader.upload(context, &self.batch, records, dropout_key)?;
        context.lap(Work::Input)?;
        let mut pass = Pass { context, inputs, tensors: &self.tensors };
        for node in &self.nodes {
            pass.forward(node)?;
            pass.context.lap(node.work()[0])?;
        }
        let Some(mut backward) = backward else { return Ok(()) };
        let mut handovers = self.recomputed.windows(2).rev().peekable();
        for ((index, node), step) in self.nodes.iter().enumerate().rev().zip(&self.steps) {
            pass.backward(node, step, &mut backward)?;
            pass.context.lap(node.work()[1])?;
            if let Some([earlier, _]) = handovers.next_if(|pair| pair[1].start == index) {
                self.nodes[earlier.clone()].iter().try_for_each(|node| pass.forward(node))?;
                pass.context.lap(Work::Recomputation)?;
            }
        }
        Ok(())
    }
}
