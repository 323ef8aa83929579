//! How a model is cut into pieces, and what a rank needs beside them. Nothing here takes any memory.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coord_compute::Element;
use coord_job::{Algorithm, Ownership, PieceSet, Precision, ZeroStage, refuse};
use coord_model::{Layout, Network, Parameter, StoredTensor};
use coord_optim::{is_elementwise, scratch_len};

use super::schedule::Schedule;
use crate::footprint::Footprint;
use crate::piece::Piece;

/// A piece that can be cut has no more than this part of the model, so that the ranks' loads even
/// out, and no more than so many elements.
const FEWEST_PIECES: usize = 64;
const MAX_PIECE_LEN: usize = 16 << 20;

/// A piece of a matrix.
pub(crate) struct Rows {
    pub piece: Piece,
    /// Within its parameter.
    pub range: Range<usize>,
}

pub struct ShardPlan {
    pub(crate) stage: ZeroStage,
    pub(crate) model: Arc<Layout>,
    algorithm: Algorithm,
    pub(crate) replicated: Arc<Piece>,
    /// For each of the model's parameters, its name in the layout of the replicated ones.
    pub(super) replicated_as: Vec<Option<Parameter>>,
    pub(crate) pieces: Vec<Rows>,
    /// For each of the model's parameters, its pieces.
    pub(super) pieces_of: Vec<Range<usize>>,
    /// For inference, and for training.
    pub(super) schedules: [Schedule; 2],
}

impl ShardPlan {
    pub(crate) fn new(
        model: &Arc<Layout>,
        network: &Network,
        algorithm: Algorithm,
        stage: ZeroStage,
    ) -> Result<Self> {
        let mut visits = [false, true].map(|is_training| network.visits(is_training));
        let mut is_sharded = vec![false; model.parameters().count()];
        visits[1].iter().flat_map(|it| &it.writes).for_each(|it| is_sharded[it.index()] = true);
        // Ranks compare their replicated parameters, so there must be one.
        if !is_sharded.contains(&false) {
            let smallest = model.parameters().min_by_key(|&it| model.range(it).len());
            smallest.iter().for_each(|it| is_sharded[it.index()] = false);
        }
        for visit in visits.iter_mut().flatten() {
            visit.reads.retain(|it| is_sharded[it.index()]);
            visit.writes.retain(|it| is_sharded[it.index()]);
        }

        let others: Vec<_> = model.parameters().filter(|it| !is_sharded[it.index()]).collect();
        let layout = Arc::new(model.subset(&others));
        let mut replicated_as = vec![None; is_sharded.len()];
        others
            .iter()
            .zip(layout.parameters())
            .for_each(|(it, own)| replicated_as[it.index()] = Some(own));

        let mut pieces = Vec::new();
        let mut pieces_of = Vec::new();
        let mut tensors = model.tensors().iter().enumerate().peekable();
        for parameter in model.parameters() {
            let whole = model.range(parameter);
            let first = pieces.len();
            while let Some((index, tensor)) =
                tensors.next_if(|it| whole.contains(&it.1.range.start))
            {
                if is_sharded[parameter.index()] {
                    pieces.extend(cut(model, algorithm, (index, tensor), whole.start));
                }
            }
            pieces_of.push(first..pieces.len());
        }
        if pieces.len() < 2 {
            refuse!("this model has too few matrices to shard. Give --zero_stage 0");
        }
        Ok(Self {
            stage,
            model: model.clone(),
            algorithm,
            replicated: Arc::new(Piece::new(model, layout, algorithm)),
            replicated_as,
            pieces,
            pieces_of,
            schedules: visits.map(|visits| Schedule::new(model, &visits, stage)),
        })
    }

    /// The model as one piece.
    pub(crate) fn whole(&self) -> Piece {
        Piece::new(&self.model, self.model.clone(), self.algorithm)
    }

    /// The bytes that each piece takes on a rank that holds it.
    pub fn sizes(&self) -> Vec<u64> {
        let size = |Rows { piece, .. }: &Rows| piece.bytes() + self.grad_bytes(piece);
        self.pieces.iter().map(size).collect()
    }

    /// At stage 1 the gradients lie in their pool.
    fn grad_bytes(&self, piece: &Piece) -> u64 {
        if self.stage == ZeroStage::Full { word_bytes(piece.lens[0]) } else { 0 }
    }

    /// Of the master weights and the optimizer's state: what is replicated, and these pieces.
    pub fn state_bytes(&self, pieces: &PieceSet) -> u64 {
        self.replicated.bytes()
            + pieces.iter().map(|piece| self.pieces[piece].piece.bytes()).sum::<u64>()
    }

    /// Elements in the pool of gathered weights, and in that of gradients.
    pub(super) fn pool_lens(&self) -> [usize; 2] {
        let [inference, training] = self.schedules.each_ref().map(|it| it.pool_lens);
        [inference[0].max(training[0]), training[1]]
    }

    /// The pieces of the rank that holds the most.
    pub fn fullest(&self, ownership: &Ownership) -> PieceSet {
        ownership.held_by(ownership.fullest(&self.sizes()).0)
    }

    /// The state of a rank that holds these `pieces`.
    pub fn footprint(
        &self,
        pieces: &PieceSet,
        precision: Precision,
        is_on_host: bool,
    ) -> Footprint {
        let mut all =
            Footprint::of_state(&self.replicated.layout, self.algorithm, precision, is_on_host);
        let computed = |len: usize| (len * Element::from(precision).bytes()) as u64;
        let [weights, grads] = self.pool_lens();
        all.weights += computed(weights);
        all.gradients += word_bytes(grads);
        all.optimizer += computed(scratch_len(self.algorithm, &self.model, false));
        for Rows { piece, .. } in pieces.iter().map(|piece| &self.pieces[piece]) {
            all.weights += word_bytes(piece.lens[0]);
            all.gradients += self.grad_bytes(piece);
            all.optimizer += piece.bytes() - word_bytes(piece.lens[0]);
        }
        all
    }
}

fn word_bytes(len: usize) -> u64 {
    (len * size_of::<f32>()) as u64
}

/// A tensor stays whole if its update needs all of it, or if files hold its transpose.
fn cut(
    model: &Layout,
    algorithm: Algorithm,
    (index, tensor): (usize, &StoredTensor),
    parameter_start: usize,
) -> impl Iterator<Item = Rows> {
    let [rows, width] = tensor.shape_in_memory();
    let most = (model.buffer_len() / FEWEST_PIECES).clamp(1, MAX_PIECE_LEN);
    let can_be_cut = is_elementwise(algorithm, tensor) && !tensor.transposed;
    let count = if can_be_cut { tensor.range.len().div_ceil(most) } else { 1 };
    // Initial weights are drawn in pairs.
    let height = rows.div_ceil(count).next_multiple_of(2);
    (0..rows).step_by(height).map(move |row| {
        let (first, height) = (row * width, height.min(rows - row));
        let layout = Arc::new(Layout::of_rows(tensor, height));
        let start = tensor.range.start - parameter_start + first;
        Rows {
            piece: Piece::located(layout, algorithm, |_| (index, first)),
            range: start..start + height * width,
        }
    })
}
