//! Evaluation over the shards in order. Each rank takes a run of whole batches, so the ranks meet
//! only once, at the end.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use anyhow::Result;
use coord_job::{Evaluation, refuse};
use coord_model::{Context, Loss};

use crate::order::share;
use crate::trainer::Joined;
use crate::workspace::micro_batches;

/// Micro-batches whose blocks are requested ahead.
const LOOKAHEAD: usize = 16;

pub(crate) fn refuse_if_empty(evaluation: &Evaluation) -> Result<()> {
    if evaluation.batch == 0 || evaluation.steps == Some(0) {
        refuse!("the evaluation is empty; set --eval_batch_size and --max_eval_steps to 1 or more");
    }
    Ok(())
}

struct Sums {
    /// Of each batch's own loss.
    loss: f64,
    totals: Vec<f64>,
    counts: Vec<u64>,
}

impl Sums {
    fn zero(loss: &dyn Loss) -> Self {
        Self { loss: 0.0, totals: vec![0.0; loss.total_len()], counts: vec![0; loss.count_len()] }
    }

    fn add_batch(&mut self, loss: &dyn Loss, totals: &[f64], counts: &[u64]) {
        self.loss += loss.parts(totals, counts).iter().map(|(_, part)| part).sum::<f64>();
        add_to(&mut self.totals, totals);
        add_to(&mut self.counts, counts);
    }
}

fn add_to<T: AddAssign + Copy>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

impl Joined<'_> {
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let whole = self.job.recipe.data.records().div_ceil(evaluation.batch.into());
        let steps = evaluation.steps.unwrap_or(whole);
        let batches = share(rank as u64, world_size as u64, steps);
        self.feed.clear();
        let own = self.evaluate_batches(batches, evaluation.batch as usize)?;
        let sums = self.sum_over_ranks(own)?;
        let mut results = self.task.loss().scores(&sums.totals, &sums.counts);
        results.push(("loss", sums.loss / steps as f64));
        results.push(("global_step", self.replica.steps()? as f64));
        Ok(results.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    fn evaluate_batches(&mut self, batches: Range<u64>, batch_size: usize) -> Result<Sums> {
        let (loss, order, capacity) = (self.task.loss(), &*self.order, self.workspace.capacity);
        let mut upcoming = batches.clone().flat_map(|batch| {
            let first = u128::from(batch) * batch_size as u128;
            micro_batches(batch_size, capacity).map(move |records| {
                records.map(|slot| order.unshuffled(first + slot as u128)).collect()
            })
        });
        let (model, weights) = (&mut self.workspace.model, &self.replica.weights);
        let backend = &mut *self.replica.backend;
        let mut context = Context::new(backend, weights, &self.workspace.arena);
        let mut sums = Sums::zero(loss);
        for _ in batches {
            let mut counts = vec![0; loss.count_len()];
            for records in micro_batches(batch_size, capacity) {
                for queued in upcoming.by_ref().take(LOOKAHEAD - self.feed.queued()) {
                    self.feed.enqueue(queued)?;
                }
                model.clear();
                // Slots only key dropout, which is off.
                self.feed.read(|record| model.push(0, record, &mut counts).map(drop))?;
                model.compute(&mut context, 0..records.len(), None)?;
            }
            sums.add_batch(loss, &weights.take_totals(context.backend)?, &counts);
        }
        Ok(sums)
    }

    fn sum_over_ranks(&mut self, mut sums: Sums) -> Result<Sums> {
        self.collective.sum_counters(&mut sums.counts)?;
        let floats = sums.totals.iter().chain([&sums.loss]);
        let mut floats: Vec<f32> = floats.map(|&sum| sum as f32).collect();
        let backend = &mut *self.replica.backend;
        let buffer = backend.allocate(floats.len())?;
        backend.upload(bytemuck::cast_slice(&floats), &buffer)?;
        self.collective.start_all_reduce(&buffer)?;
        self.collective.wait()?;
        backend.download(&buffer, bytemuck::cast_slice_mut(&mut floats))?;
        for (sum, float) in sums.totals.iter_mut().chain([&mut sums.loss]).zip(floats) {
            *sum = float.into();
        }
        Ok(sums)
    }
}
