//! Chooses the micro-batch, and holds the model and the arena that are sized for it.

use std::ops::Range;

use anyhow::Result;
use coord_compute::{Backend, Element};
use coord_job::{Job, Precision, refuse};
use coord_model::{Arena, Features, Model, Task};

use crate::order::share;

/// On the host, more tokens at once take more memory and compute no faster.
const HOST_TOKENS: usize = 4096;
/// Likewise on the largest cards.
const DEVICE_TOKENS: usize = 65536;

/// For its value, its gradient, two moments and any working copy.
fn bytes_per_parameter(precision: Precision) -> usize {
    let working = if precision == Precision::F32 { 0 } else { Element::from(precision).bytes() };
    4 * size_of::<f32>() + working
}

/// Left to a card's driver and libraries. NCCL alone can take 1.6 GB, and takes it after the arena.
fn reserved_bytes(memory: u64) -> u64 {
    (memory / 10).max(3 << 30).min(memory / 4)
}

pub(crate) struct Workspace {
    pub model: Box<dyn Model>,
    pub arena: Arena,
    /// The most records in a micro-batch.
    pub capacity: usize,
}

impl Workspace {
    pub fn allocate(
        backend: &mut dyn Backend,
        task: &dyn Task,
        job: &Job,
        capacity: usize,
    ) -> Result<Self> {
        let model = task.model(&all_features(job), capacity);
        backend.reserve(&model.limits())?;
        Ok(Self { arena: Arena::allocate(backend, model.arena_len())?, model, capacity })
    }
}

/// The ranges of the features over training and held-out shards, all of which the model must hold.
pub(crate) fn all_features(job: &Job) -> Features {
    let mut features = job.recipe.data.features.clone();
    let held_out = job.evaluation.iter().flat_map(|evaluation| &evaluation.held_out);
    for (name, other) in held_out.flat_map(|data| &data.features) {
        let Some(own) = features.get_mut(name) else { continue };
        own.min_length = own.min_length.min(other.min_length);
        own.max_length = own.max_length.max(other.max_length);
        own.min_value = own.min_value.min(other.min_value);
        own.max_value = own.max_value.max(other.max_value);
    }
    features
}

/// Cuts `records` into as few micro-batches as `capacity` allows, of nearly equal size.
pub(crate) fn micro_batches(records: usize, capacity: usize) -> impl Iterator<Item = Range<usize>> {
    let count = records.div_ceil(capacity) as u64;
    (0..count)
        .map(move |index| share(index, count, records as u64))
        .map(|part| part.start as usize..part.end as usize)
}

/// The size of the largest micro-batch of a rank that has `records` in each step. It depends on the
/// device's whole memory, never on what is free, so that a run can be repeated.
pub(crate) fn choose_capacity(
    backend: &dyn Backend,
    task: &dyn Task,
    job: &Job,
    records: usize,
) -> Result<usize> {
    let records = records.max(1);
    let memory = backend.memory_bytes();
    let tokens = if memory.is_some() { DEVICE_TOKENS } else { HOST_TOKENS };
    let by_tokens = tokens / task.record_tokens(&job.recipe.data.features).max(1);
    let mut most = job.micro_batch.map_or(by_tokens, |asked| asked as usize).clamp(1, records);
    if let Some(memory) = memory {
        most = Fit::new(backend, task, job, memory).at_most(most)?;
    }
    Ok(records.div_ceil(records.div_ceil(most)))
}

/// The most records, up to the job's batch, that `backend` would compute at once if its device had
/// `memory` bytes. Nothing is allocated. If not even one fits, the job is refused.
pub fn largest_micro_batch(
    backend: &dyn Backend,
    task: &dyn Task,
    job: &Job,
    memory: u64,
) -> Result<usize> {
    Fit::new(backend, task, job, memory).at_most(job.recipe.global_batch as usize)
}

/// What fits a device's memory.
struct Fit<'a> {
    backend: &'a dyn Backend,
    task: &'a dyn Task,
    job: &'a Job,
    usable_bytes: u64,
}

impl<'a> Fit<'a> {
    fn new(backend: &'a dyn Backend, task: &'a dyn Task, job: &'a Job, memory: u64) -> Self {
        Self { backend, task, job, usable_bytes: memory - reserved_bytes(memory) }
    }

    fn bytes(&self, capacity: usize) -> u64 {
        let model = self.task.model(&all_features(self.job), capacity);
        let precision = self.job.precision;
        let state = self.task.layout().buffer_len() * bytes_per_parameter(precision);
        state as u64
            + model.arena_len().bytes(precision)
            + self.backend.scratch_bytes(&model.limits())
    }

    fn at_most(&self, wanted: usize) -> Result<usize> {
        let (mut fits, mut too_many) = (0, wanted + 1);
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            if self.bytes(middle) <= self.usable_bytes {
                fits = middle;
            } else {
                too_many = middle;
            }
        }
        if fits == 0 {
            refuse!(
                "{}; choose a smaller model, shorter records or a larger card",
                self.shortfall(1)
            );
        }
        if fits < wanted && self.job.micro_batch.is_some() {
            refuse!("{}; set --micro_batch_size to {fits}, or omit it", self.shortfall(wanted));
        }
        Ok(fits)
    }

    fn shortfall(&self, capacity: usize) -> String {
        format!(
            "the model with a micro-batch of {capacity} needs {} MiB, and {} has {} MiB for it",
            self.bytes(capacity).div_ceil(1 << 20),
            self.backend.description(),
            self.usable_bytes >> 20
        )
    }
}

#[cfg(test)]
mod tests {
    use coord_compute::reference::Reference;
    use coord_job::{DataSpec, FeatureKind, FeatureSummary, OptimizerSpec, Recipe, Refusal};
    use coord_model::{Registry, bert};

    use super::*;

    const GIB: u64 = 1 << 30;

    /// `bert_base` on records of 128 tokens.
    fn job(micro_batch: Option<u32>) -> (Job, Box<dyn Task>) {
        let features = [("input_ids", 128), ("masked_lm_positions", 20)].map(|(name, length)| {
            let (kind, min_length, max_length) = (FeatureKind::Int64, length, length);
            (
                name.into(),
                FeatureSummary { kind, min_length, max_length, min_value: 0, max_value: 0 },
            )
        });
        let recipe = Recipe {
            model: bert::preset("bert_base", 30522).unwrap(),
            data: DataSpec { shards: Vec::new(), features: features.into() },
            seed: 0,
            global_batch: 256,
            optimizer: OptimizerSpec::google(1e-4, 0),
        };
        let task = Registry::builtin().task(&recipe.model).unwrap();
        let (steps, checkpoint_interval) = (1, 1);
        (
            Job {
                recipe,
                steps,
                train: true,
                checkpoint_interval,
                micro_batch,
                evaluation: None,
                precision: Default::default(),
                loss_scaling: Default::default(),
            },
            task,
        )
    }

    #[test]
    fn the_host_takes_about_4096_tokens_in_equal_parts_unless_told_otherwise() {
        let capacity = |micro_batch, records| {
            let (job, task) = job(micro_batch);
            choose_capacity(&Reference::default(), &*task, &job, records).unwrap()
        };
        assert_eq!([5, 32, 33, 256].map(|records| capacity(None, records)), [5, 32, 17, 32]);
        assert_eq!([5, 256].map(|records| capacity(Some(64), records)), [5, 64]);
    }

    #[test]
    fn a_card_takes_the_most_that_fits_and_refuses_what_does_not() {
        let backend = Reference::default();
        let ((free, task), (fixed, _)) = (job(None), job(Some(256)));
        let fit = Fit::new(&backend, &*task, &free, 12 * GIB);
        let most = fit.at_most(256).unwrap();
        assert!(fit.bytes(most) <= fit.usable_bytes && fit.usable_bytes < fit.bytes(most + 1));

        let too_many = Fit::new(&backend, &*task, &fixed, 12 * GIB).at_most(256).unwrap_err();
        assert!(too_many.to_string().contains(&format!("--micro_batch_size to {most}")));
        let too_large = Fit::new(&backend, &*task, &free, 2 * GIB).at_most(1).unwrap_err();
        assert!(too_large.is::<Refusal>() && too_large.to_string().contains("has 1536 MiB"));
    }
}
