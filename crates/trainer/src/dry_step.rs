//! A step on full records, for a backend that only lists its work.

use anyhow::Result;
use coord_compute::Backend;
use coord_compute::ops::muon::Products;
use coord_job::OptimizerSpec;
use coord_model::{
    Arena, Backward, FLOPS_OF_A_MULTIPLY_ADD, Network, Profiler, Weights, record_tokens, scores,
};
use coord_optim::{Optimizer, Update};

use crate::buckets::overlapped_len;
use crate::memory::Workload;

pub struct DryStep {
    network: Network,
    arena: Arena,
    weights: Weights,
    optimizer: Optimizer,
    records: usize,
}

impl DryStep {
    pub(crate) fn new(
        workload: &Workload<'_>,
        backend: &mut dyn Backend,
        records: usize,
    ) -> Result<Self> {
        let layout = &workload.assembly.layout;
        let mut network = workload.network(records)?;
        network.push_full(records as u32, record_tokens(&workload.features));
        backend.reserve(&network.limits)?;
        backend.check_layers(&network.layer_shapes)?;
        let spec =
            OptimizerSpec { algorithm: workload.optimizer, ..OptimizerSpec::google(1e-4, 0) };
        Ok(Self {
            arena: Arena::allocate(backend, &network.arena)?,
            weights: Weights::allocate(backend, layout)?,
            optimizer: Optimizer::allocate(backend, &spec, layout)?,
            network,
            records,
        })
    }

    pub fn parameters(&self) -> u64 {
        self.weights.layout().parameter_count()
    }

    /// Of the micro-batch.
    pub fn model_flops(&self) -> f64 {
        FLOPS_OF_A_MULTIPLY_ADD * self.network.multiply_adds() as f64
    }

    /// How many gradients can be summed during the backward pass, and how many only after it.
    pub fn gradients(&self) -> [usize; 2] {
        let early = overlapped_len(self.weights.layout());
        [early, self.weights.grads().len() - early]
    }

    pub fn compute_micro_batch(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let backward = Backward {
            dropout_key: 0,
            counts: &[1; scores::COUNTS],
            loss_scale: 1.0,
            z_loss: 0.0,
            finished: &mut |_| Ok(()),
            profiler: &mut Profiler::default(),
        };
        self.network.compute(
            backend,
            &mut &self.weights,
            &self.arena,
            0..self.records,
            Some(backward),
        )
    }

    /// All that follows the last micro-batch.
    pub fn update(&mut self, backend: &mut dyn Backend) -> Result<()> {
        backend.start_summary(&self.weights.grads(), &self.weights.totals())?;
        backend.zero(&self.weights.totals())?;
        let update = Update {
            number: 1,
            learning_rate: 1e-4,
            grad_norm: 1.0,
            loss_scale: 1.0,
            products: Products::Batched,
        };
        self.optimizer.update(backend, &self.weights, update)
    }
}
