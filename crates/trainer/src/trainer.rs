//! One rank's trainer: its state, and its place among the other ranks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use coord_collective::Collective;
use coord_compute::Backend;
use coord_job::{Algorithm, Evaluation, Job, OrRefuse, RecordId, refuse};
use coord_model::{Assembly, Profiler, Registry};

use crate::generation::{Generation, Joined};
use crate::loader::Loader;
use crate::network_share::NetworkWatch;
use crate::order::slots_of;
use crate::replica::Replica;
use crate::snapshot::SpareMemory;
use crate::workspace::{Workspace, choose_capacity};
use crate::{BlockSource, Requests, Snapshot, StepOutcome, evaluate};

pub struct Trainer {
    job: Job,
    assembly: Assembly,
    loader: Loader,
    spare: SpareMemory,
    /// Before the buffers, so that an all-reduce is aborted before they are freed.
    generation: Option<Generation>,
    workspace: Option<Workspace>,
    replica: Replica,
}

impl Trainer {
    /// Refuses a job whose data does not suit its model, or whose model does not fit the device.
    pub fn new(
        job: &Job,
        registry: &Registry,
        backend: Box<dyn Backend>,
        blocks: Box<dyn BlockSource>,
    ) -> Result<Self> {
        if backend.precision() != job.precision {
            let device = backend.description();
            let has = backend.precision();
            refuse!("{device} computes in {has}, not {}; give --precision {has}", job.precision);
        }
        let assembly = registry.assemble(&job.recipe.model)?;
        let loader = Loader::new(job, blocks).or_refuse()?;
        assembly.check_data(&job.recipe.data.features)?;
        if let Some(evaluation) = &job.evaluation {
            evaluate::check(job, &assembly, evaluation)?;
        }
        choose_capacity(&*backend, &assembly, job, 1)?;
        Ok(Self {
            job: job.clone(),
            loader,
            spare: SpareMemory::default(),
            generation: None,
            workspace: None,
            replica: Replica::allocate(backend, &assembly, job)?,
            assembly,
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.replica.backend
    }

    /// Of all the devices that it has joined, if each one's is known.
    pub fn peak_flops(&self) -> Option<f64> {
        self.generation.as_ref()?.peak_flops
    }

    /// `None` until it has state, and after a load or a transfer that broke off.
    pub fn completed_steps(&self) -> Option<u64> {
        self.replica.state.map(|state| state.steps)
    }

    /// Starts at step 0, from the seed and the matching tensors of a Hugging Face folder.
    /// It leaves the collective, if it had one.
    pub fn initialize(&mut self, weights: Option<&Path>) -> Result<()> {
        self.leave();
        self.replica.initialize(&self.assembly, &self.job, weights)
    }

    /// Verifies a checkpoint and loads it. It leaves the collective, if it had one.
    pub fn restore(&mut self, checkpoint: &Path) -> Result<()> {
        self.leave();
        self.replica.restore(&self.job, checkpoint)
    }

    /// Takes a place among the ranks of `collective`, and the state of rank `source`. All of them
    /// call it. After an error in any method, joining another collective lets training go on.
    pub fn join(&mut self, collective: Box<dyn Collective>, source: usize) -> Result<()> {
        self.leave();
        let rank = collective.rank();
        let slots = slots_of(rank, collective.world_size(), self.job.recipe.global_batch);
        let capacity = choose_capacity(self.backend(), &self.assembly, &self.job, slots.len())?;
        let generation = self.generation.insert(Generation {
            collective,
            slots,
            profiler: Profiler::default(),
            network_watch: NetworkWatch::default(),
            peak_flops: None,
            usable: false,
        });
        let collective = &mut *generation.collective;
        self.replica.backend.zero(self.replica.weights.sums())?;
        self.replica.share(collective, source)?;
        let Self { workspace, replica, assembly, job, .. } = self;
        Workspace::renew(workspace, replica, collective, assembly, job, capacity)?;
        // It comes last, so that no rank goes on before all have passed their checks.
        generation.peak_flops = self.replica.peak_flops_of_all(collective)?;
        if self.job.train && self.job.recipe.optimizer.algorithm == Algorithm::Muon {
            self.replica.compare_devices(collective)?;
        }
        generation.usable = true;
        // Rank 0 is the one that writes checkpoints.
        if rank == 0 && self.job.train && !self.replica.is_on_host() {
            self.spare.prepare(self.replica.saved_len());
        }
        Ok(())
    }

    /// Drops the collective, which aborts whatever it has under way. The state stays.
    pub fn leave(&mut self) {
        self.generation = None;
        self.loader.clear();
    }

    /// Leaves, and drops the state, so that the next [`Trainer::join`] replaces it.
    pub fn forget(&mut self) {
        self.leave();
        self.replica.state = None;
    }

    /// Waits for what the device still has to do after [`Trainer::leave`]. If the device is lost,
    /// it fails, and the state is gone.
    pub fn settle(&mut self) -> Result<()> {
        let any = self.replica.weights.values().prefix(1);
        self.replica.backend.download(&any, &mut [0; 4]).inspect_err(|_| self.forget())
    }

    /// A hash of the master weights, which identical replicas share.
    pub fn checksum(&mut self) -> Result<u64> {
        self.replica.checksum()
    }

    /// The global batch of `step`, by slot. Steps count from 1, as in the metrics.
    pub fn records_of(&mut self, step: u64) -> Vec<RecordId> {
        let slots = 0..self.job.recipe.global_batch;
        self.loader.batches.records(step.saturating_sub(1), &slots)
    }

    /// Reads and decodes this rank's share of the first `steps` batches as training does, computes
    /// nothing, and returns their tokens.
    pub fn read_batches(&mut self, steps: u64) -> Result<u64> {
        self.together(|joined| {
            joined.loader.clear();
            let tokens = (0..steps)
                .map(|step| joined.read_batch(step).map(|it| it.tokens().iter().sum::<u64>()))
                .sum();
            joined.loader.clear();
            tokens
        })
    }

    /// Trains on the next batch. The state changes only if the all-reduce completed.
    pub fn step(&mut self, requests: Requests) -> Result<StepOutcome> {
        self.together(|joined| joined.step(requests))
    }

    /// Every rank calls it and gets the result. Training goes on as if it had not been called.
    /// Held-out shards must be those of the job.
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        evaluate::check(&self.job, &self.assembly, evaluation)?;
        self.together(|joined| joined.evaluate(evaluation))
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let mut config = self.assembly.exported_config.clone();
        self.job.config_overrides.iter().for_each(|(key, value)| config[key] = value.clone());
        Snapshot::take(&mut self.replica, config, &self.spare)
    }

    fn together<T>(&mut self, work: impl FnOnce(&mut Joined<'_>) -> Result<T>) -> Result<T> {
        let generation = self.generation.as_mut().filter(|generation| generation.usable);
        let (generation, workspace) = generation
            .zip(self.workspace.as_mut())
            .context("this rank must join the others first")?;
        let result = work(&mut Joined {
            job: &self.job,
            assembly: &self.assembly,
            loader: &mut self.loader,
            collective: &mut *generation.collective,
            slots: &generation.slots,
            profiler: &mut generation.profiler,
            network_watch: &mut generation.network_watch,
            workspace,
            replica: &mut self.replica,
        });
        generation.usable = result.is_ok();
        result
    }
}
