//! A finished graph with its task: from stored records to gradients.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coord_compute::ops::Store;
use coord_compute::{Backend, LayerShape, Limits};
use coord_job::random::derive;
use xxhash_rust::xxh3::xxh3_64;

use super::batch::Batch;
use super::cache::KeyValueCache;
use super::flops::Flops;
use super::inputs::Uploader;
use super::planner::{Merge, Planner};
use super::{Backward, Graph, Node, Pass, Stage, Visit};
use crate::api::{Example, Prediction, Record, Task};
use crate::bounds::Bounds;
use crate::{Arena, ArenaLayout, Layout, Parameters, scores};

const GATHER_WAIT: &str = "gather_wait";
const RECOMPUTATION: &str = "recomputation";

/// Holds a batch of decoded records, and computes any part of it.
pub struct Network {
    /// The largest shapes that it passes to a backend.
    pub limits: Limits,
    /// What a backend is to be checked on before it trains this model.
    pub layer_shapes: Vec<LayerShape>,
    /// Of the arena that it computes in.
    pub arena: ArenaLayout,
    pub(crate) layout: Layout,
    pub(crate) bounds: Bounds,
    /// Stretches of nodes that keep their outputs in the same memory, in turn.
    pub(crate) recomputed: Vec<Range<usize>>,
    nodes: Vec<Box<dyn Node>>,
    /// The nodes in the order in which inference runs them, and training.
    orders: [Vec<(usize, Stage)>; 2],
    /// For each node, the last one's first.
    merges: Vec<Vec<Merge>>,
    flops: Flops,
    task: Arc<dyn Task>,
    /// `None` in evaluation.
    mask_key: Option<u64>,
    example: Example,
    batch: Batch,
    uploader: Uploader,
    cache: Option<KeyValueCache>,
}

impl Network {
    /// The phase of a profile for waiting for records, decoding them and sending them to the device.
    pub const INPUT: &str = "input";

    pub(crate) fn new(graph: Graph, task: Arc<dyn Task>) -> Result<Self> {
        let Graph { mut arena, mut nodes, mut stretches, capacity, bounds, .. } = graph;
        if let Some(mistake) = graph.mistake {
            bail!(mistake);
        }
        ensure!(bounds.labels.is_some(), "it never calls predict");
        let layout = Layout::new(&graph.parameters);
        let mut names = BTreeSet::new();
        if let Some(second) = layout.tensors().iter().find(|tensor| !names.insert(&tensor.name)) {
            bail!("two of its tensors are named {}", second.name);
        }
        let mut planner = Planner::new(&mut arena, capacity, &graph.tensors);
        let mut merges = Vec::new();
        for node in nodes.iter_mut().rev() {
            node.plan_backward(&mut planner)?;
            merges.push(planner.end_node());
        }
        let layer_shapes =
            planner.layer_shapes.into_iter().rev().chain(graph.layer_shapes).collect();
        let needs_identity = graph.needs_identity || merges.iter().any(|it| !it.is_empty());
        stretches.retain(|stretch| graph.recomputes && !stretch.is_empty());
        Ok(Self {
            uploader: Uploader::new(&mut arena, capacity, graph.constants, needs_identity),
            limits: graph.limits,
            layer_shapes,
            arena,
            layout,
            bounds,
            orders: orders(nodes.len(), &stretches),
            recomputed: stretches,
            nodes,
            merges,
            flops: graph.flops,
            task,
            mask_key: None,
            example: Example {
                most_tokens: capacity.tokens,
                most_predictions: capacity.predictions,
                ..Example::default()
            },
            batch: Batch::default(),
            cache: None,
        })
    }

    /// The phases of a profile that [`Network::compute`] charges.
    pub fn phases(&self) -> impl Iterator<Item = &'static str> {
        self.nodes.iter().flat_map(|node| node.phases()).chain([
            Self::INPUT,
            RECOMPUTATION,
            GATHER_WAIT,
        ])
    }

    /// What each run of a node uses, in the order of [`Network::compute`].
    pub fn visits(&self, is_training: bool) -> Vec<Visit> {
        let visit = |&(index, stage): &(usize, Stage)| {
            let node = &self.nodes[index];
            let matrices_if = |is_used| if is_used { node.matrices() } else { Vec::new() };
            Visit {
                reads: matrices_if(node.reads_matrices(stage)),
                writes: matrices_if(stage == Stage::Backward),
            }
        };
        self.orders[usize::from(is_training)].iter().map(visit).collect()
    }

    /// Empties the batch. For training, `mask_key` comes from the seed and the step, and keys any
    /// masks that are drawn afresh. Without it, each record fixes its own.
    pub fn begin_batch(&mut self, mask_key: Option<u64>) {
        self.batch.clear();
        self.mask_key = mask_key;
    }

    /// Checks a serialised record and appends it to the batch, adds to the [`counts`](scores), and
    /// returns the record's tokens. `slot` is its place in the global batch.
    pub fn push(&mut self, slot: u32, record: &[u8], counts: &mut [u64]) -> Result<u64> {
        let key = self.mask_key.map_or_else(|| xxh3_64(record), |key| derive(key, slot.into()));
        self.example.clear();
        self.task.example(&mut Record::new(record, key), &mut self.example)?;
        self.task.documents().inspect(|documents| documents.separate(&mut self.example));
        self.bounds.check_example(&self.example)?;
        scores::count(counts, &self.example);
        self.batch.push(slot, &self.example);
        self.batch.multiply_adds += self.flops.multiply_adds(&self.example);
        Ok(self.example.tokens.len() as u64)
    }

    /// Appends `records` that are each one document of `length` tokens, with all the
    /// predictions that one can have. Only their sizes mean anything.
    pub fn push_full(&mut self, records: u32, length: usize) {
        self.example.clear();
        self.example.tokens.extend(&vec![0; length], 0);
        let prediction = |token| Prediction { token, label: 0, weight: 1.0 };
        let predictions = self.example.most_predictions.min(length);
        self.example.predictions.extend((0..predictions).map(prediction));
        (0..records).for_each(|slot| self.batch.push(slot, &self.example));
        self.batch.multiply_adds += u64::from(records) * self.flops.multiply_adds(&self.example);
    }

    /// Of the batch's forward pass. [`FLOPS_OF_A_MULTIPLY_ADD`](super::FLOPS_OF_A_MULTIPLY_ADD)
    /// makes model FLOPs of them.
    pub fn multiply_adds(&self) -> u64 {
        self.batch.multiply_adds
    }

    /// What the batch asks the model to predict.
    pub fn labels(&self) -> impl Iterator<Item = u32> {
        self.batch.predictions.iter().map(|prediction| prediction.label)
    }

    /// Makes `example` the whole batch, with no task.
    pub(crate) fn set_example(&mut self, example: &Example) -> Result<()> {
        self.bounds.check_example(example)?;
        self.batch.clear();
        self.batch.push(0, example);
        Ok(())
    }

    /// From now on each batch is one record, which goes on with the text of those before it.
    pub(crate) fn start_caching(&mut self) {
        self.cache = Some(KeyValueCache::default());
    }

    /// Adds the share of `records`, which are no more than the capacity, to the loss's totals.
    /// With `backward` it applies dropout, and adds their share to the gradients too. With no records
    /// it still makes every visit, in which other ranks may need this one.
    pub fn compute(
        &mut self,
        backend: &mut dyn Backend,
        weights: &mut dyn Parameters,
        arena: &Arena,
        records: Range<usize>,
        mut backward: Option<Backward<'_>>,
    ) -> Result<()> {
        let order = &self.orders[usize::from(backward.is_some())];
        if records.is_empty() {
            return order
                .iter()
                .try_for_each(|_| weights.enter(backend).and_then(|_| weights.leave()));
        }
        let dropout_key = backward.as_ref().map(|backward| backward.dropout_key);
        let inputs = &self.uploader.upload(backend, arena, &self.batch, records, dropout_key)?;
        let pass = &mut Pass { backend, weights, arena, inputs, cache: self.cache.as_mut() };
        let charge = |backward: &mut Option<Backward<'_>>, pass: &mut Pass<'_>, phase| {
            backward.as_mut().map_or(Ok(()), |it| it.profiler.charge(pass.backend, phase))
        };
        charge(&mut backward, pass, Self::INPUT)?;
        for &(index, stage) in order {
            let node = &self.nodes[index];
            if pass.weights.enter(pass.backend)? {
                charge(&mut backward, pass, GATHER_WAIT)?;
            }
            if let Some(backward) = backward.as_mut().filter(|_| stage == Stage::Backward) {
                node.backward(pass, backward)?;
                let merges = &self.merges[self.nodes.len() - 1 - index];
                merges.iter().try_for_each(|it| pass.gather(it.share, it.total, Store::Add))?;
            } else {
                node.forward(pass)?;
            }
            pass.weights.leave()?;
            let phase = match stage {
                Stage::Inference | Stage::Forward => node.phases()[0],
                Stage::Recomputation => RECOMPUTATION,
                Stage::Backward => node.phases()[1],
            };
            charge(&mut backward, pass, phase)?;
        }
        Ok(())
    }
}

/// Going back, each stretch that is `recomputed` is run again once the next is done with their memory.
fn orders(nodes: usize, recomputed: &[Range<usize>]) -> [Vec<(usize, Stage)>; 2] {
    let at = |stage| move |index| (index, stage);
    let mut training: Vec<_> = (0..nodes).map(at(Stage::Forward)).collect();
    let mut handovers = recomputed.windows(2).rev().peekable();
    for index in (0..nodes).rev() {
        training.push((index, Stage::Backward));
        if let Some([earlier, _]) = handovers.next_if(|pair| pair[1].start == index) {
            training.extend(earlier.clone().map(at(Stage::Recomputation)));
        }
    }
    [(0..nodes).map(at(Stage::Inference)).collect(), training]
}
