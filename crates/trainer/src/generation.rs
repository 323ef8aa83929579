//! A rank's part in one generation.

use std::ops::Range;

use anyhow::Result;
use coord_collective::Collective;
use coord_job::{Job, StepMetrics};
use coord_model::{Assembly, Profiler};

use crate::loader::Loader;
use crate::network_share::NetworkWatch;
use crate::replica::{Decision, Replica};
use crate::sharded::{Gathering, Pass};
use crate::workspace::Workspace;

pub(crate) struct Generation {
    pub collective: Box<dyn Collective>,
    /// This rank's share of each batch.
    pub slots: Range<u32>,
    /// How many it cuts that into. Sharded ranks must all take as many, though some may be empty.
    pub micro_batches: usize,
    pub profiler: Profiler,
    pub network_watch: NetworkWatch,
    /// Of all its devices together, if each one's is known.
    pub peak_flops: Option<f64>,
    /// False after a failure, which leaves the collective and the gradients in an unknown state.
    pub usable: bool,
}

/// A step of which only the update is left.
pub(crate) struct Prepared {
    pub decision: Decision,
    pub metrics: StepMetrics,
}

/// The parts of a trainer that has joined a generation, for a step or an evaluation to work with.
pub(crate) struct Joined<'a> {
    pub job: &'a Job,
    pub assembly: &'a Assembly,
    pub loader: &'a mut Loader,
    pub collective: &'a mut dyn Collective,
    pub slots: &'a Range<u32>,
    pub micro_batches: usize,
    pub prepared: &'a mut Option<Prepared>,
    pub profiler: &'a mut Profiler,
    pub network_watch: &'a mut NetworkWatch,
    pub workspace: &'a mut Workspace,
    pub replica: &'a mut Replica,
}

impl Joined<'_> {
    /// Adds these records of the network's batch to the loss's totals, with no backward pass.
    pub fn infer(&mut self, records: Range<usize>) -> Result<()> {
        let Workspace { network, arena, .. } = self.workspace;
        let Replica { backend, weights, shards, .. } = self.replica;
        let backend = &mut **backend;
        let Some(shards) = shards else {
            return network.compute(backend, &mut &*weights, arena, records, None);
        };
        let mut gathering = Gathering::new(shards, weights, self.collective, Pass::Inference)?;
        network.compute(backend, &mut gathering, arena, records, None)?;
        gathering.finish(backend).map(drop)
    }
}
