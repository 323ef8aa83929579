//! One rank's trainer: its state, and its place among the other ranks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_collective::Collective;
use coord_compute::Backend;
use coord_job::{
    Algorithm, Evaluation, Job, OrRefuse, PieceSet, RecordId, Resharding, StepMetrics, refuse,
};
use coord_model::{Assembly, Profiler, Registry};

use crate::generation::{Generation, Joined, Prepared};
use crate::loader::Loader;
use crate::network_share::NetworkWatch;
use crate::order::slots_of;
use crate::replica::Replica;
use crate::sharded::{Backups, Shards};
use crate::snapshot::SpareMemory;
use crate::source::Reader;
use crate::workspace::{Workspace, choose_capacity, workload};
use crate::{Backup, BlockSource, Requests, Snapshot, Source, StepOutcome, evaluate};

pub struct Trainer {
    job: Job,
    assembly: Assembly,
    loader: Loader,
    spare: SpareMemory,
    /// Before the buffers, so that an all-reduce is aborted before they are freed.
    generation: Option<Generation>,
    workspace: Option<Workspace>,
    prepared: Option<Prepared>,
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
        let plan = workload(&*backend, &assembly, job).shard_plan(job.zero_stage)?;
        let no_pieces = &PieceSet::none(0);
        choose_capacity(&*backend, &assembly, job, 1, plan.as_ref().map(|it| (it, no_pieces)))?;
        Ok(Self {
            job: job.clone(),
            loader,
            spare: SpareMemory::default(),
            generation: None,
            workspace: None,
            prepared: None,
            replica: Replica::allocate(backend, &assembly, job, plan)?,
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

    /// Those that it holds of its state.
    pub fn pieces(&self) -> PieceSet {
        self.replica.shards.as_ref().map_or_else(PieceSet::whole, Shards::held)
    }

    /// Whether [`Trainer::finish_step`] can complete a step that broke off.
    pub fn is_prepared(&self) -> bool {
        self.prepared.is_some()
    }

    /// Starts at step 0, from the seed and the matching tensors of a Hugging Face folder.
    /// It leaves the collective, if it had one.
    pub fn initialize(&mut self, weights: Option<&Path>) -> Result<()> {
        self.load(Source::Start(weights))
    }

    /// Verifies a checkpoint and loads it. It leaves the collective, if it had one.
    pub fn restore(&mut self, checkpoint: &Path) -> Result<()> {
        // One of another data order is refused before it is read.
        Reader::new(Source::Checkpoint(checkpoint), &self.assembly, &self.job, None).state()?;
        coord_checkpoint::verify(checkpoint)?;
        self.load(Source::Checkpoint(checkpoint))
    }

    fn load(&mut self, source: Source<'_>) -> Result<()> {
        self.leave();
        self.replica.load(&mut Reader::new(source, &self.assembly, &self.job, None))
    }

    /// Takes a place among the ranks of `collective`, and the state of rank `source`. All of them
    /// call it. After an error in any method, joining another collective lets training go on.
    pub fn join(&mut self, collective: Box<dyn Collective>, source: usize) -> Result<()> {
        ensure!(
            self.replica.shards.is_none(),
            "sharded ranks must be told which pieces are theirs"
        );
        self.join_from(collective, source, None)
    }

    /// Likewise. Rank `source` gives only what is replicated. A rank reads from `from` whatever it
    /// is to send or to hold, if it lacks that and nobody sends it. Its pieces, if it has any, are
    /// of this state.
    pub fn join_sharded(
        &mut self,
        collective: Box<dyn Collective>,
        source: usize,
        resharding: &Resharding,
        from: Source<'_>,
    ) -> Result<()> {
        self.join_from(collective, source, Some((resharding, from)))
    }

    fn join_from(
        &mut self,
        collective: Box<dyn Collective>,
        source: usize,
        sharded: Option<(&Resharding, Source<'_>)>,
    ) -> Result<()> {
        self.leave();
        self.prepared = None;
        let Self { workspace, replica, assembly, job, .. } = self;
        let rank = collective.rank();
        let slots = slots_of(rank, collective.world_size(), job.recipe.global_batch);
        let plan = replica.shards.as_ref().map(|shards| shards.plan.clone());
        let sharded = sharded.zip(plan.as_deref());
        // All ranks leave room for the most pieces that any holds, as the launch has planned.
        let most = sharded.map(|((it, _), plan)| plan.fullest(&it.ownership));
        let share = plan.as_deref().zip(most.as_ref());
        let capacity = choose_capacity(&*replica.backend, assembly, job, slots.len(), share)?;
        let generation = self.generation.insert(Generation {
            collective,
            micro_batches: slots.len().div_ceil(capacity),
            slots,
            profiler: Profiler::default(),
            network_watch: NetworkWatch::default(),
            peak_flops: None,
            usable: false,
        });
        let collective = &mut *generation.collective;
        replica.backend.zero(replica.weights.sums())?;

        if let Some(((resharding, from), plan)) = sharded {
            let reader = &mut Reader::new(from, assembly, job, Some(plan));
            if rank == source && replica.state.is_none() {
                replica.load(reader).or_refuse()?;
            }
            replica.share(collective, source)?;
            let moves_pieces = resharding.senders.iter().any(Option::is_some);
            if moves_pieces {
                // The ring takes what it sends for itself, which a checkpoint's writer may be reading.
                replica.detach_views();
            }
            let shards = replica.shards.as_mut().expect("it has their plan");
            // Pieces that come need the arena's memory, until those that go have gone.
            workspace
                .take_if(|_| moves_pieces || shards.held() != resharding.ownership.held_by(rank));
            shards.reshard(&mut *replica.backend, collective, resharding, reader)?;
            let counts = collective.all_gather(&[generation.micro_batches as u64])?;
            generation.micro_batches = counts.into_iter().max().unwrap_or(0) as usize;
        } else {
            replica.share(collective, source)?;
        }
        Workspace::renew(workspace, replica, collective, assembly, job, capacity)?;
        // It comes last, so that no rank goes on before all have passed their checks.
        generation.peak_flops = replica.peak_flops_of_all(collective)?;
        if job.train && job.recipe.optimizer.algorithm == Algorithm::Muon {
            replica.compare_devices(collective)?;
        }
        generation.usable = true;
        // Rank 0 is the one that writes checkpoints.
        if sharded.is_none() && rank == 0 && job.train && !replica.is_on_host() {
            self.spare.prepare(replica.replicated.bytes() as usize / size_of::<f32>());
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
        self.prepared = None;
        self.replica.forget();
    }

    /// Waits for what the device still has to do after [`Trainer::leave`]. If the device is lost,
    /// it fails, and the state is gone.
    pub fn settle(&mut self) -> Result<()> {
        let any = self.replica.weights.values().prefix(1);
        self.replica.backend.download(&any, &mut [0; 4]).inspect_err(|_| self.forget())
    }

    /// A hash of the master weights that every rank holds.
    pub fn checksum(&mut self) -> Result<u64> {
        self.replica.checksum(&self.replica.weights.values().clone())
    }

    /// Likewise for each of its pieces that another rank holds too.
    pub fn piece_checksums(&mut self) -> Result<BTreeMap<u32, u64>> {
        let has_twins = |it: &&Shards| it.ownership().is_ok_and(|it| it.copies > 1);
        let Some(shards) = self.replica.shards.as_ref().filter(has_twins) else {
            return Ok(BTreeMap::new());
        };
        let values = |piece| Some((piece as u32, shards.buffers(piece)?.swap_remove(0)));
        let all: Vec<_> = shards.held().iter().filter_map(values).collect();
        all.iter().map(|(piece, values)| Ok((*piece, self.replica.checksum(values)?))).collect()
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

    /// Applies the update of a sharded step that broke off when only that was left.
    pub fn finish_step(&mut self) -> Result<StepMetrics> {
        let Prepared { decision, metrics } = self.prepared.take().context("no step is prepared")?;
        self.replica.update(&self.job, decision).map(|()| metrics)
    }

    /// Every rank calls it and gets the result. Training goes on as if it had not been called.
    /// Held-out shards must be those of the job.
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        evaluate::check(&self.job, &self.assembly, evaluation)?;
        self.together(|joined| joined.evaluate(evaluation))
    }

    /// Of all that it holds.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let held = &self.pieces();
        self.snapshot_of(held, held, &[])
    }

    /// Of these `pieces` of a state. Those that are not `held` are read from its `backups`.
    pub fn snapshot_of(
        &mut self,
        pieces: &PieceSet,
        held: &PieceSet,
        backups: &[Backup],
    ) -> Result<Snapshot> {
        let mut config = self.assembly.exported_config.clone();
        self.job.config_overrides.iter().for_each(|(key, value)| config[key] = value.clone());
        let plan = self.replica.shards.as_ref().map(|shards| shards.plan.clone());
        let Some(plan) = plan.filter(|_| held != pieces) else {
            return Snapshot::take(&mut self.replica, held, config, &self.spare);
        };
        let backups = &Backups::open(backups, &plan)?;
        let snapshot = match held.is_empty() {
            true => Snapshot::of_backups(backups, &plan, config)?,
            false => Snapshot::take(&mut self.replica, held, config, &self.spare)?,
        };
        snapshot.completed(pieces, backups, &plan)
    }

    /// Writes a snapshot of its present state, and reads from the device what was not copied.
    pub fn write(&mut self, snapshot: &Snapshot, dir: &Path) -> Result<()> {
        let backend = RefCell::new(&mut *self.replica.backend);
        snapshot.write_with(dir, &|from, to| {
            backend.borrow_mut().download(from, bytemuck::cast_slice_mut(to))
        })
    }

    /// Of a backup of these pieces, but for a few words.
    pub fn backup_bytes(&self, pieces: &PieceSet) -> u64 {
        self.replica.shards.as_ref().map_or(0, |shards| shards.plan.state_bytes(pieces))
    }

    /// Whether all ranks have the same replicated weights. Every rank calls it.
    pub fn replicas_agree(&mut self) -> Result<bool> {
        let own = self.checksum()?;
        self.together(|it| Ok(it.collective.all_gather(&[own])?.iter().all(|&sum| sum == own)))
    }

    /// Writes into `file` the pieces that [this rank backs up](coord_job::Ownership::backed_up_by).
    /// Every rank calls it, and none writes unless all have a file. `written` hears of this rank's
    /// write before any rank can learn that all have succeeded, which is what it returns.
    pub fn back_up(
        &mut self,
        file: Option<File>,
        written: &mut dyn FnMut(&std::io::Result<()>),
    ) -> Result<bool> {
        self.together(|Joined { collective, replica, .. }| {
            let mut lacking = [u64::from(file.is_none())];
            collective.sum_counters(&mut lacking)?;
            let Some(file) = file.filter(|_| lacking == [0]) else { return Ok(false) };
            let (buffers, state) = (replica.buffers(), (replica.state()?, &replica.algorithms));
            let shards = replica.shards.as_ref().context("only sharded state has backups")?;
            let result =
                shards.back_up(&mut *replica.backend, *collective, file, &buffers, state)?;
            written(&result);
            let mut failures = [u64::from(result.is_err())];
            collective.sum_counters(&mut failures).map(|()| failures == [0])
        })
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
            micro_batches: generation.micro_batches,
            prepared: &mut self.prepared,
            profiler: &mut generation.profiler,
            network_watch: &mut generation.network_watch,
            workspace,
            replica: &mut self.replica,
        });
        generation.usable = result.is_ok();
        result
    }
}
