//! Evaluation. Each rank takes a run of whole batches, so the ranks meet only once, at the end.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use anyhow::{Context as _, Result, ensure};
use coord_job::{Evaluation, Job, OrRefuse, refuse};
use coord_model::{Context, Loss, Task};

use crate::eval_plan::Plan;
use crate::trainer::Joined;
use crate::workspace::all_features;

/// Micro-batches whose blocks are requested ahead.
const LOOKAHEAD: usize = 16;
/// Each record of a sample may lie in a block of its own, so the look-ahead also ends at this many.
const LOOKAHEAD_BLOCKS: usize = 64;

/// Refuses an evaluation that could not run.
pub(crate) fn check(job: &Job, task: &dyn Task, evaluation: &Evaluation) -> Result<()> {
    if evaluation.batch == 0 || evaluation.steps == Some(0) {
        refuse!("the evaluation is empty; set --eval_batch_size and --max_eval_steps to 1 or more");
    }
    let Some(held_out) = &evaluation.held_out else { return Ok(()) };
    let of_job = job.evaluation.as_ref().and_then(|own| own.held_out.as_ref());
    ensure!(of_job == Some(held_out), "these held-out shards are not part of the job");
    if held_out.records() == 0 {
        refuse!("the held-out shards hold no records; check the files to evaluate on");
    }
    task.check_data(&held_out.features).context("in the held-out shards").or_refuse()?;
    task.check_data(&all_features(job))
        .context("the held-out and training shards differ; make both with the same settings")
        .or_refuse()
}

struct Sums {
    /// Of each batch's own loss, times its weight.
    loss: f64,
    totals: Vec<f64>,
    counts: Vec<u64>,
}

impl Sums {
    fn zero(loss: &dyn Loss) -> Self {
        Self { loss: 0.0, totals: vec![0.0; loss.total_len()], counts: vec![0; loss.count_len()] }
    }

    fn add_batch(&mut self, loss: &dyn Loss, totals: &[f64], counts: &[u64], weight: f64) {
        self.loss += weight * loss.parts(totals, counts).iter().map(|(_, part)| part).sum::<f64>();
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
        let plan = Plan::new(self.job, evaluation)?;
        self.forget_batches();
        let own = self.evaluate_batches(&plan, plan.batches_of(rank, world_size))?;
        let sums = self.sum_over_ranks(own)?;
        let mut results = self.task.loss().scores(&sums.totals, &sums.counts);
        results.push(("loss", sums.loss / plan.weight_of(0..plan.batches)));
        results.push(("global_step", self.replica.steps()? as f64));
        Ok(results.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    fn evaluate_batches(&mut self, plan: &Plan, batches: Range<u64>) -> Result<Sums> {
        let (loss, capacity) = (self.task.loss(), self.workspace.capacity);
        let upcoming = batches.clone().flat_map(|batch| plan.micro_batches(batch, capacity));
        let mut upcoming = upcoming.map(|indices| indices.map(|at| plan.record(at)).collect());
        let (model, weights) = (&mut self.workspace.model, &self.replica.weights);
        let backend = &mut *self.replica.backend;
        let mut context = Context::new(backend, weights, &self.workspace.arena);
        let mut sums = Sums::zero(loss);
        for batch in batches {
            let mut counts = vec![0; loss.count_len()];
            for records in plan.micro_batches(batch, capacity) {
                while self.feed.queued() < LOOKAHEAD
                    && self.feed.queued_blocks() < LOOKAHEAD_BLOCKS
                    && let Some(queued) = upcoming.next()
                {
                    self.feed.enqueue(queued)?;
                }
                model.clear();
                // Slots only key dropout, which is off.
                self.feed.read(|record| model.push(0, record, &mut counts).map(drop))?;
                model.compute(&mut context, 0..records.count(), None)?;
            }
            let totals = weights.take_totals(context.backend)?;
            sums.add_batch(loss, &totals, &counts, plan.weight_of(batch..batch + 1));
        }
        Ok(sums)
    }

    /// Each rank fills its own row of a table of bits, so that all add the same `f64`s in order.
    fn sum_over_ranks(&mut self, own: Sums) -> Result<Sums> {
        let mut sums = Sums { counts: own.counts, ..Sums::zero(self.task.loss()) };
        self.collective.sum_counters(&mut sums.counts)?;
        let row: Vec<u64> = [own.loss].into_iter().chain(own.totals).map(f64::to_bits).collect();
        let mut table = vec![0; row.len() * self.collective.world_size()];
        table[row.len() * self.collective.rank()..][..row.len()].copy_from_slice(&row);
        self.collective.sum_counters(&mut table)?;
        let table: Vec<f64> = table.into_iter().map(f64::from_bits).collect();
        for row in table.chunks(row.len()) {
            sums.loss += row[0];
            add_to(&mut sums.totals, &row[1..]);
        }
        Ok(sums)
    }
}
