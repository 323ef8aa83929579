//! One rank's trainer: its state, and its place among the other ranks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use coord_collective::Collective;
use coord_compute::Backend;
use coord_job::{Evaluation, Job, OrRefuse};
use coord_model::{Registry, Task};

use crate::evaluate::refuse_if_empty;
use crate::feed::Feed;
use crate::order::{DataOrder, slots_of};
use crate::replica::Replica;
use crate::workspace::{Workspace, choose_capacity};
use crate::{BlockSource, Requests, Snapshot, StepOutcome};

pub struct Trainer {
    job: Job,
    task: Box<dyn Task>,
    order: DataOrder,
    feed: Feed,
    /// Before the buffers, so that an all-reduce is aborted before they are freed.
    seat: Option<Seat>,
    workspace: Option<Workspace>,
    replica: Replica,
}

/// This rank's part in one generation.
struct Seat {
    collective: Box<dyn Collective>,
    slots: Range<u32>,
    /// False after a failure, which leaves the collective and the gradients in an unknown state.
    usable: bool,
}

/// The parts of a trainer that has joined, for a step or an evaluation to work with.
pub(crate) struct Joined<'a> {
    pub job: &'a Job,
    pub task: &'a dyn Task,
    pub order: &'a mut DataOrder,
    pub feed: &'a mut Feed,
    pub collective: &'a mut dyn Collective,
    pub slots: Range<u32>,
    pub workspace: &'a mut Workspace,
    pub replica: &'a mut Replica,
}

impl Trainer {
    /// Refuses a job whose data does not suit its model, or whose model does not fit the device.
    pub fn new(
        job: &Job,
        registry: &Registry,
        backend: Box<dyn Backend>,
        blocks: Box<dyn BlockSource>,
    ) -> Result<Self> {
        let recipe = &job.recipe;
        let task = registry.task(&recipe.model)?;
        let order =
            DataOrder::new(recipe.seed, &recipe.data.shards, recipe.global_batch).or_refuse()?;
        task.check_data(&recipe.data.features)?;
        job.evaluation.as_ref().map(refuse_if_empty).transpose()?;
        choose_capacity(&*backend, &*task, job, 1)?;
        Ok(Self {
            job: job.clone(),
            order,
            feed: Feed::new(blocks, &recipe.data.shards),
            seat: None,
            workspace: None,
            replica: Replica::allocate(backend, &*task, recipe)?,
            task,
        })
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.replica.backend
    }

    /// `None` until it has state, and after a load or a transfer that broke off.
    pub fn completed_steps(&self) -> Option<u64> {
        self.replica.completed_steps
    }

    /// Starts at step 0, from the seed and the matching tensors of a Hugging Face folder.
    /// It leaves the collective, if it had one.
    pub fn initialize(&mut self, weights: Option<&Path>) -> Result<()> {
        self.leave();
        self.replica.initialize(&*self.task, self.job.recipe.seed, weights)
    }

    /// Verifies a checkpoint and loads it. It leaves the collective, if it had one.
    pub fn restore(&mut self, checkpoint: &Path) -> Result<()> {
        self.leave();
        self.replica.restore(checkpoint)
    }

    /// Takes a place among the ranks of `collective`, and the state of rank `source`. All of them
    /// call it. After an error in any method, joining another collective lets training go on.
    pub fn join(&mut self, collective: Box<dyn Collective>, source: usize) -> Result<()> {
        self.leave();
        let (rank, world_size) = (collective.rank(), collective.world_size());
        let slots = slots_of(rank, world_size, self.job.recipe.global_batch);
        let seat = self.seat.insert(Seat { collective, slots, usable: false });
        let backend = &mut *self.replica.backend;
        let capacity = choose_capacity(backend, &*self.task, &self.job, seat.slots.len())?;
        self.workspace.take_if(|workspace| workspace.capacity != capacity);
        if self.workspace.is_none() {
            self.workspace = Some(Workspace::allocate(backend, &*self.task, &self.job, capacity)?);
        }
        backend.zero(self.replica.weights.sums())?;
        self.replica.share(&mut *seat.collective, source)?;
        seat.usable = true;
        Ok(())
    }

    /// Drops the collective, which aborts whatever it has under way. The state stays.
    pub fn leave(&mut self) {
        self.seat = None;
        self.feed.clear();
    }

    /// Trains on the next batch. The state changes only if the all-reduce completed.
    pub fn step(&mut self, requests: Requests) -> Result<StepOutcome> {
        self.together(|joined| joined.step(requests))
    }

    /// Google's evaluation, over the shards in order. Every rank calls it and gets the result.
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        refuse_if_empty(evaluation)?;
        self.together(|joined| joined.evaluate(evaluation))
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.replica.snapshot(&*self.task)
    }

    fn together<T>(&mut self, work: impl FnOnce(&mut Joined<'_>) -> Result<T>) -> Result<T> {
        let seat = self.seat.as_mut().filter(|seat| seat.usable);
        let (seat, workspace) =
            seat.zip(self.workspace.as_mut()).context("this rank must join the others first")?;
        let result = work(&mut Joined {
            job: &self.job,
            task: &*self.task,
            order: &mut self.order,
            feed: &mut self.feed,
            collective: &mut *seat.collective,
            slots: seat.slots.clone(),
            workspace,
            replica: &mut self.replica,
        });
        seat.usable = result.is_ok();
        result
    }
}
