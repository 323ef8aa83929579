//! One rank's copy of the state of training, and the ways in which it comes and goes.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use coord_collective::Collective;
use coord_compute::ops::muon::Products;
use coord_compute::{Backend, Buffer, HostStorage};
use coord_job::{Algorithms, Job};
use coord_model::{Assembly, Weights};
use coord_optim::{Optimizer, Update};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::copy_on_write::{self, CopyOnWrite};
use crate::loss_scale::LossScale;
use crate::piece::Piece;
use crate::sharded::{ShardPlan, Shards};
use crate::source::Reader;
use crate::state::TrainerState;
use crate::tuning;

/// Weights in one download of a checksum.
const HASHED_AT_ONCE: usize = 1 << 20;

/// All that an update needs beside the gradients.
#[derive(Clone, Copy)]
pub(crate) struct Decision {
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub loss_scale: Option<LossScale>,
}

pub(crate) struct Replica {
    /// What every rank holds in `weights` and `optimizer`: the whole model, but for any `shards`.
    pub replicated: Arc<Piece>,
    pub weights: Weights,
    pub optimizer: Optimizer,
    pub shards: Option<Shards>,
    /// `None` while the buffers do not hold the state of any step.
    pub state: Option<TrainerState>,
    /// Those that the job's products take. They are stored and shared with the state.
    pub algorithms: Algorithms,
    /// The fastest way to multiply that gives every rank's device the same bits.
    pub products: Products,
    /// Those of the snapshots of this step.
    views: Vec<Weak<CopyOnWrite>>,
    /// Last, so that it outlives its buffers.
    pub backend: Box<dyn Backend>,
}

impl Replica {
    pub fn allocate(
        mut backend: Box<dyn Backend>,
        assembly: &Assembly,
        job: &Job,
        plan: Option<ShardPlan>,
    ) -> Result<Self> {
        let (spec, model) = (&job.recipe.optimizer, &assembly.layout);
        let whole = || Arc::new(Piece::new(model, model.clone(), spec.algorithm));
        let replicated = plan.as_ref().map_or_else(whole, |plan| plan.replicated.clone());
        Ok(Self {
            weights: Weights::allocate(&mut *backend, &replicated.layout)?,
            optimizer: Optimizer::allocate(&mut *backend, spec, &replicated.layout)?,
            shards: plan.map(|plan| Shards::new(&mut *backend, plan, spec)).transpose()?,
            replicated,
            state: None,
            algorithms: Algorithms::default(),
            products: Products::OneByOne,
            views: Vec::new(),
            backend,
        })
    }

    pub fn is_on_host(&self) -> bool {
        self.weights.values().storage::<HostStorage>().is_some()
    }

    /// Those of the replicated piece.
    pub fn buffers(&self) -> Vec<Buffer> {
        let state = self.optimizer.state().iter().map(|(_, buffer)| buffer);
        [self.weights.values()].into_iter().chain(state).cloned().collect()
    }

    /// Keeps showing a tensor in host memory as it is now.
    pub fn view(&mut self, tensor: &Buffer) -> Arc<CopyOnWrite> {
        let view = Arc::new(CopyOnWrite::new(tensor));
        self.views.push(Arc::downgrade(&view));
        view
    }

    /// Comes before anything that writes the weights or the optimizer's state.
    pub fn detach_views(&mut self) {
        // A job is sharded for want of memory, which a copy would take.
        if self.shards.is_some() {
            copy_on_write::await_fast_writer(&self.views);
        }
        self.views.drain(..).filter_map(|view| view.upgrade()).for_each(|view| view.detach());
    }

    pub fn state(&self) -> Result<TrainerState> {
        self.state.context("this rank has no weights yet")
    }

    pub fn forget(&mut self) {
        self.state = None;
        self.shards.iter_mut().for_each(Shards::forget);
    }

    /// Takes the state that `reader` has, but for its sharded pieces.
    pub fn load(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let (state, algorithms) = reader.state()?;
        self.detach_views();
        self.forget();
        let buffers = self.buffers();
        reader.load(&mut *self.backend, (None, &self.replicated), &buffers)?;
        self.weights.refresh_working(&mut *self.backend)?;
        if state.steps > 0 {
            self.algorithms = algorithms;
        }
        self.state = Some(state);
        Ok(())
    }

    pub fn zero_grads(&mut self) -> Result<()> {
        self.backend.zero(self.weights.sums())?;
        self.shards.iter().try_for_each(|shards| shards.zero_grads(&mut *self.backend))
    }

    /// Moves the state on by a step, and leaves the gradients and totals zero.
    pub fn update(&mut self, job: &Job, decision: Decision) -> Result<()> {
        let Decision { grad_norm, learning_rate, loss_scale } = decision;
        let before = self.state()?;
        if !grad_norm.is_finite() {
            self.zero_grads()?;
            self.state = Some(before.after_skip(learning_rate));
            return Ok(());
        }
        self.detach_views();
        let backend = &mut *self.backend;
        backend.zero(&self.weights.totals())?;
        // An update that a device error cuts short leaves the state of no step.
        self.state = None;
        let update = Update {
            number: before.updates + 1,
            learning_rate,
            grad_norm,
            loss_scale: LossScale::factor_of(loss_scale),
            products: self.products,
        };
        self.optimizer.update(backend, &self.weights, update)?;
        self.shards.iter_mut().try_for_each(|shards| shards.update(backend, update))?;
        let scale = loss_scale.map(|scale| scale.after_update(job.loss_scaling.window));
        self.state = Some(before.after_update(learning_rate, grad_norm, scale));
        Ok(())
    }

    /// Gives every rank the replicated state of rank `source`. Nothing is sent if all have it already.
    pub fn share(&mut self, collective: &mut dyn Collective, source: usize) -> Result<()> {
        let mut offered = TrainerState::encode(self.state.filter(|_| collective.rank() == source));
        collective.sum_counters(&mut offered)?;
        let state = TrainerState::decode(offered).with_context(|| {
            format!("rank {source} is to send its weights to the others, but has none")
        })?;
        // They come first, so that no rank has the state without them if this breaks off.
        if tuning::is_tuned(&*self.backend) {
            self.algorithms = tuning::broadcast(collective, &self.algorithms, source)?;
        }
        let mut lacking = [u64::from(self.state != Some(state))];
        collective.sum_counters(&mut lacking)?;
        if lacking == [0] {
            return Ok(());
        }
        self.detach_views();
        if self.state != Some(state) {
            self.forget();
        }
        // A broadcast that breaks off spoils its target, so a rank that has this state already
        // takes it into the gradients, and throws it away.
        let has_it = self.state.is_some() && collective.rank() != source;
        let grads = self.weights.grads();
        let mut broadcast = |buffer: &Buffer| {
            let target = if has_it { &grads.prefix(buffer.len()) } else { buffer };
            collective.broadcast(target, source)
        };
        broadcast(self.weights.values())?;
        if state.steps > 0 {
            self.optimizer.state().iter().try_for_each(|(_, buffer)| broadcast(buffer))?;
        } else if self.state.is_none() {
            self.optimizer.reset(&mut *self.backend)?;
        }
        if has_it {
            self.backend.zero(&grads)?;
        }
        self.weights.refresh_working(&mut *self.backend)?;
        self.state = Some(state);
        Ok(())
    }

    /// For an update that multiplies matrices, and must still leave the replicas identical.
    pub fn compare_devices(&mut self, collective: &mut dyn Collective) -> Result<()> {
        let own = xxh3_64(self.backend.product_fingerprint().as_bytes()) >> 24;
        let mut sum = [own];
        collective.sum_counters(&mut sum)?;
        let is_unlike = sum != [own * collective.world_size() as u64];
        let mut ranks = [is_unlike, !self.backend.batches_products()].map(u64::from);
        collective.sum_counters(&mut ranks)?;
        let products = match ranks {
            [0, 0] => Products::Batched,
            [0, _] => Products::OneByOne,
            _ => Products::Portable,
        };
        if products == Products::Portable && self.products != products && collective.rank() == 0 {
            tracing::warn!(
                "the ranks differ in their GPU, version of cuBLASLt or instruction set, so Muon \
                 takes a slower matrix product that gives them all the same bits"
            );
        }
        self.products = products;
        Ok(())
    }

    pub fn peak_flops_of_all(&self, collective: &mut dyn Collective) -> Result<Option<f64>> {
        let mut sums = self.backend.peak_flops().map_or([0, 1], |peak| [(peak / 1e6) as u64, 0]);
        collective.sum_counters(&mut sums)?;
        let [megaflops, unknown] = sums;
        Ok((unknown == 0).then_some(megaflops as f64 * 1e6))
    }

    pub fn checksum(&mut self, values: &Buffer) -> Result<u64> {
        self.state()?;
        let mut hash = Xxh3Default::new();
        let mut bytes = Vec::new();
        for start in (0..values.len()).step_by(HASHED_AT_ONCE) {
            let part = values.slice(start..values.len().min(start + HASHED_AT_ONCE));
            bytes.resize(part.bytes(), 0);
            self.backend.download(&part, &mut bytes)?;
            hash.update(&bytes);
        }
        Ok(hash.digest())
    }
}
