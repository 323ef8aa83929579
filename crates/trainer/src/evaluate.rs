//! Evaluation. Each rank takes a run of whole batches, so the ranks meet only once, at the end.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use anyhow::{Context as _, Result, ensure};
use coord_job::{Evaluation, Job, OrRefuse, refuse};
use coord_model::Assembly;
use coord_model::scores::{COUNTS, TOTALS};

use crate::eval_plan::Plan;
use crate::generation::Joined;
use crate::replica::Replica;
use crate::workspace::{Workspace, all_features};

/// Micro-batches whose blocks are requested ahead.
const LOOKAHEAD: usize = 16;
/// Each record of a sample may lie in a block of its own, so the look-ahead also ends at this many.
const LOOKAHEAD_BLOCKS: usize = 64;

/// Refuses an evaluation that could not run.
pub(crate) fn check(job: &Job, assembly: &Assembly, evaluation: &Evaluation) -> Result<()> {
    if evaluation.batch == 0 || evaluation.steps == Some(0) {
        refuse!("the evaluation is empty; set --eval_batch_size and --max_eval_steps to 1 or more");
    }
    let Some(held_out) = &evaluation.held_out else { return Ok(()) };
    let of_job = job.evaluation.as_ref().and_then(|own| own.held_out.as_ref());
    ensure!(of_job == Some(held_out), "these held-out shards are not part of the job");
    if held_out.records() == 0 {
        refuse!("the held-out shards hold no records; check the files to evaluate on");
    }
    assembly.check_data(&held_out.features).context("in the held-out shards").or_refuse()?;
    assembly
        .check_data(&all_features(job))
        .context("the held-out and training shards differ; make both with the same settings")
        .or_refuse()
}

#[derive(Default)]
struct Sums {
    /// Of each batch's own loss, times its weight.
    loss: f64,
    totals: [f64; TOTALS],
    counts: [u64; COUNTS],
}

fn add_to<T: AddAssign + Copy>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

impl Joined<'_> {
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        let plan = Plan::new(self.job, evaluation)?;
        let batches = plan.batches_of(self.collective.rank(), self.collective.world_size());
        self.loader.clear();
        let own = self.evaluate_batches(&plan, batches)?;
        let sums = self.sum_over_ranks(own)?;
        let mut results = self.assembly.scores.results(&sums.totals, &sums.counts);
        results.push(("loss", sums.loss / plan.weight_of(0..plan.batches)));
        results.push(("global_step", self.replica.state()?.steps as f64));
        Ok(results.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    fn evaluate_batches(&mut self, plan: &Plan, batches: Range<u64>) -> Result<Sums> {
        let Workspace { network, arena, capacity } = self.workspace;
        let Replica { backend, weights, .. } = self.replica;
        let feed = &mut self.loader.feed;
        let upcoming = batches.clone().flat_map(|batch| plan.micro_batches(batch, *capacity));
        let mut upcoming = upcoming.map(|indices| indices.map(|at| plan.record(at)).collect());
        let mut sums = Sums::default();
        for batch in batches {
            let mut counts = [0; COUNTS];
            for records in plan.micro_batches(batch, *capacity) {
                while feed.queued() < LOOKAHEAD
                    && feed.queued_blocks() < LOOKAHEAD_BLOCKS
                    && let Some(queued) = upcoming.next()
                {
                    feed.enqueue(queued)?;
                }
                network.begin_batch(None);
                // Slots only key dropout, which is off.
                feed.read(|record| network.push(0, record, &mut counts).map(drop))?;
                network.compute(&mut **backend, weights, arena, 0..records.count(), None)?;
            }
            let totals = weights.take_totals(&mut **backend)?;
            sums.loss +=
                plan.weight_of(batch..batch + 1) * self.assembly.scores.loss(&totals, &counts);
            add_to(&mut sums.totals, &totals);
            add_to(&mut sums.counts, &counts);
        }
        Ok(sums)
    }

    /// Each rank fills its own row of a table of bits, so that all add the same `f64`s in order.
    fn sum_over_ranks(&mut self, own: Sums) -> Result<Sums> {
        let mut sums = Sums { counts: own.counts, ..Sums::default() };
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
