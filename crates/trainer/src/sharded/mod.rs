//! State that is sharded between the ranks, as in ZeRO.
//!
//! Weight matrices and tables are cut into pieces, of which a rank holds some. The few other
//! parameters are *replicated*: every rank holds them, as it holds all of them without sharding.

mod backup;
mod gather;
mod plan;
mod schedule;
mod transfer;

use std::sync::Arc;

use anyhow::{Context, Result};
use coord_collective::Collective;
use coord_compute::{Backend, Buffer};
use coord_job::{OptimizerSpec, Ownership, PieceSet, ZeroStage};
use coord_optim::{Optimizer, Update, allocate_scratch};

pub use backup::Backup;
pub(crate) use backup::{Backups, Stored};
use gather::Pools;
pub(crate) use gather::{Gathering, Pass};
pub use plan::ShardPlan;

/// The elements of one broadcast. Ranks that do not want them need memory for as many.
const SENT_AT_ONCE: usize = 4 << 20;

/// Cuts `len` elements into runs that fit `scratch`, and gives each run's start and place there.
fn runs(len: usize, scratch: &Buffer) -> impl Iterator<Item = (usize, Buffer)> {
    let most = scratch.len().min(SENT_AT_ONCE);
    (0..len).step_by(most).map(move |start| (start, scratch.prefix(most.min(len - start))))
}

/// The master weights of a piece, and their optimizer's state.
struct Held {
    values: Buffer,
    optimizer: Optimizer,
}

impl Held {
    fn buffers(&self) -> Vec<Buffer> {
        let state = self.optimizer.state().iter().map(|(_, buffer)| buffer);
        [&self.values].into_iter().chain(state).cloned().collect()
    }
}

/// The pieces that one rank holds.
pub(crate) struct Shards {
    pub plan: Arc<ShardPlan>,
    held: Vec<Option<Held>>,
    spec: OptimizerSpec,
    scratch: Option<Buffer>,
    /// `None` until it has joined, and while pieces move.
    pools: Option<Pools>,
}

impl Shards {
    pub fn new(backend: &mut dyn Backend, plan: ShardPlan, spec: &OptimizerSpec) -> Result<Self> {
        Ok(Self {
            held: plan.pieces.iter().map(|_| None).collect(),
            spec: spec.clone(),
            // Muon takes one matrix at a time, so that a piece gets the same bits on any holder.
            scratch: allocate_scratch(backend, spec.algorithm, &plan.model, false)?,
            plan: Arc::new(plan),
            pools: None,
        })
    }

    pub fn held(&self) -> PieceSet {
        PieceSet::from_fn(self.held.len(), |piece| self.held[piece].is_some())
    }

    pub fn buffers(&self, piece: usize) -> Option<Vec<Buffer>> {
        self.held[piece].as_ref().map(Held::buffers)
    }

    pub fn forget(&mut self) {
        self.held.fill_with(|| None);
    }

    fn allocate(&self, backend: &mut dyn Backend, piece: usize) -> Result<Held> {
        let layout = &self.plan.pieces[piece].piece.layout;
        let scratch = self.scratch.clone();
        Ok(Held {
            values: backend.allocate(layout.buffer_len())?,
            optimizer: Optimizer::with_scratch(backend, &self.spec, layout, scratch, false)?,
        })
    }

    fn pools(&self) -> Result<&Pools> {
        self.pools.as_ref().context("this rank must join the others first")
    }

    pub fn ownership(&self) -> Result<&Ownership> {
        Ok(&self.pools()?.ownership)
    }

    /// The sum of the squares of all pieces' gradients. Every rank calls it, and gets the same bits.
    pub fn sum_of_squares(
        &self,
        backend: &mut dyn Backend,
        collective: &mut dyn Collective,
    ) -> Result<f64> {
        let pools = self.pools()?;
        let mut own = 0.0;
        for piece in pools.ownership.owned_by(collective.rank()).iter() {
            own += backend.sum_of_squares(pools.sums_of(piece))?;
        }
        Ok(collective.all_gather(&[f64::to_bits(own)])?.into_iter().map(f64::from_bits).sum())
    }

    pub fn zero_grads(&self, backend: &mut dyn Backend) -> Result<()> {
        backend.zero(&self.pools()?.sums)
    }

    /// Leaves the gradients zero.
    pub fn update(&mut self, backend: &mut dyn Backend, update: Update) -> Result<()> {
        let pools = self.pools.as_mut().context("the gradients are gone")?;
        pools.is_gathered = false;
        for (piece, held) in self.held.iter().enumerate() {
            if let Some(Held { values, optimizer }) = held {
                optimizer.update_buffers(backend, values, None, pools.sums_of(piece), update)?;
            }
        }
        // There a rank also has what it gave to the others' pieces.
        if self.plan.stage == ZeroStage::Optimizer {
            backend.zero(&pools.sums)?;
        }
        Ok(())
    }
}
