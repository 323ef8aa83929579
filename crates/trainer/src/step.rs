//! One step: read, agree on the counts, compute, all-reduce, update.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use coord_collective::Collective;
use coord_job::StepMetrics;
use coord_job::random::derive;
use coord_model::{Backward, Context, Stream, Update, learning_rate};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::buckets::Reduction;
use crate::trainer::Joined;
use crate::workspace::micro_batches;

/// How far ahead blocks are requested. It is less where blocks last only a few steps.
const MAX_LOOKAHEAD_STEPS: u64 = 32;

/// What to do after a step. If any rank asks for a thing, all agree to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    pub checkpoint: bool,
    pub stop: bool,
    /// Wait for a new generation.
    pub pause: bool,
}

#[derive(Clone, Debug)]
pub struct StepOutcome {
    pub metrics: StepMetrics,
    pub agreed: Requests,
}

/// What is known of a batch before it is computed.
struct Tally {
    requests: Requests,
    tokens: u64,
    /// A sum, so that it is the same however the slots are dealt.
    digest: u64,
    counts: Vec<u64>,
}

impl Tally {
    fn sum_over(self, collective: &mut dyn Collective) -> Result<Self> {
        let Requests { checkpoint, stop, pause } = self.requests;
        let mut counters =
            vec![checkpoint.into(), stop.into(), self.tokens, self.digest, pause.into()];
        counters.extend(&self.counts);
        collective.sum_counters(&mut counters)?;
        Ok(Self {
            requests: Requests {
                checkpoint: counters[0] > 0,
                stop: counters[1] > 0,
                pause: counters[4] > 0,
            },
            tokens: counters[2],
            digest: counters[3],
            counts: counters.split_off(5),
        })
    }
}

impl Joined<'_> {
    pub fn step(&mut self, requests: Requests) -> Result<StepOutcome> {
        let completed = self.replica.steps()?;
        self.prefetch(completed)?;
        let tally = self.read_batch(completed, requests)?.sum_over(self.collective)?;
        self.sum_gradients(completed, &tally.counts)?;

        let replica = &mut *self.replica;
        let totals = replica.weights.take_totals(&mut *replica.backend)?;
        let rate = learning_rate(&self.job.recipe.optimizer, completed, self.job.steps);
        // An update that a device error cuts short leaves the state of no step.
        replica.completed_steps = None;
        let update = replica.optimizer.update(&mut *replica.backend, &replica.weights, rate)?;
        replica.completed_steps = Some(completed + 1);

        let parts = self.task.loss().parts(&totals, &tally.counts);
        let grad_norm = match update {
            Update::Applied { grad_norm } => Some(grad_norm),
            Update::Skipped => None,
        };
        let metrics = StepMetrics {
            step: completed + 1,
            loss: finite(parts.iter().map(|(_, part)| part).sum()),
            loss_parts: named(&parts),
            learning_rate: rate,
            grad_norm,
            tokens: tally.tokens,
            world_size: self.collective.world_size() as u32,
            time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            batch_digest: format!("{:016x}", tally.digest),
            skipped: grad_norm.is_none(),
            loss_scale: None,
            overflows: 0,
        };
        Ok(StepOutcome { metrics, agreed: tally.requests })
    }

    /// Queues this step's batch and the next ones, up to the job's last.
    fn prefetch(&mut self, completed: u64) -> Result<()> {
        let lookahead = (self.order.steps_per_block() / 2).clamp(2, MAX_LOOKAHEAD_STEPS);
        let end = self.job.steps.clamp(completed + 1, completed + lookahead);
        for step in completed + self.feed.queued() as u64..end {
            let batch = self.slots.clone().map(|slot| self.order.record(step, slot));
            self.feed.enqueue(batch.collect())?;
        }
        Ok(())
    }

    fn read_batch(&mut self, completed: u64, requests: Requests) -> Result<Tally> {
        let counts = vec![0; self.task.loss().count_len()];
        let mut tally = Tally { requests, tokens: 0, digest: 0, counts };
        let (model, mut slot) = (&mut self.workspace.model, self.slots.start);
        model.clear();
        model.key_masks(derive(Stream::Masks.key(self.job.recipe.seed), completed));
        self.feed.read(|record| {
            tally.tokens += model.push(slot, record, &mut tally.counts)?;
            tally.digest = tally.digest.wrapping_add(xxh3_64_with_seed(record, slot.into()));
            slot += 1;
            Ok(())
        })?;
        Ok(tally)
    }

    /// Leaves the global batch's gradients and totals on every rank.
    fn sum_gradients(&mut self, completed: u64, counts: &[u64]) -> Result<()> {
        let (workspace, weights) = (&mut *self.workspace, &self.replica.weights);
        let backend = &mut *self.replica.backend;
        let mut context = Context::new(backend, weights, &workspace.arena);
        let mut reduction = Reduction::new(self.collective, weights);
        let dropout_key = derive(Stream::Dropout.key(self.job.recipe.seed), completed);
        for records in micro_batches(self.slots.len(), workspace.capacity) {
            let is_last = records.end == self.slots.len();
            let finished = &mut |matrix| if is_last { reduction.finished(matrix) } else { Ok(()) };
            let backward = Backward { dropout_key, counts, finished };
            workspace.model.compute(&mut context, records, Some(backward))?;
        }
        reduction.complete()
    }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

fn named(parts: &[(&str, f64)]) -> BTreeMap<String, Option<f64>> {
    parts.iter().map(|&(name, part)| (name.to_owned(), finite(part))).collect()
}
