//! One step: compute, decode the next batch meanwhile, meet the other ranks once, update.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use coord_job::StepMetrics;
use coord_job::random::derive;
use coord_model::{Backward, Context, Stream, Update, Work, learning_rate};

use crate::batch::Tally;
use crate::buckets::Reduction;
use crate::loss_scale::LossScale;
use crate::profile::mean_seconds;
use crate::trainer::Joined;
use crate::workspace::micro_batches;

/// A rise of the loss that is not worth reporting. Each rank measures it on other records.
const SMALL_RISE: f64 = 1.0;

/// What to do after a step. If any rank asks for a thing, all agree to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    pub checkpoint: bool,
    /// Wait for a new generation.
    pub pause: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StepOutcome {
    pub metrics: StepMetrics,
    pub agreed: Requests,
    /// The part of the step in which this rank read and computed, and did not wait for the others.
    pub computed: Duration,
}

/// What the last step did for the next one.
#[derive(Default)]
pub(crate) enum ReadAhead {
    #[default]
    Nothing,
    /// Every rank's model holds its share of the batch, which adds up to this.
    Decoded(Tally),
    /// The last step went on regardless, so the error belongs to the step that needs the batch.
    Failed(anyhow::Error),
}

/// A batch whose gradients every rank holds.
struct Pass {
    tally: Tally,
    totals: Vec<f64>,
    /// With the loss scale divided out.
    grad_norm: f64,
    agreed: Requests,
    waited: Duration,
    /// Summed over the ranks.
    laps: Vec<u64>,
}

impl Joined<'_> {
    pub fn step(&mut self, requests: Requests) -> Result<StepOutcome> {
        self.lap(Work::BetweenSteps)?;
        let (started, completed) = (Instant::now(), self.replica.steps()?);
        let mut loss_scale = self.replica.standing()?.loss_scale;
        let mut pass = self.pass(completed, loss_scale, requests)?;
        let (mut overflows, mut waited, mut laps) = (0, pass.waited, pass.laps.clone());
        while let Some(smaller) = loss_scale.and_then(LossScale::halved)
            && pass.overflowed()
        {
            self.replica.backend.zero(self.replica.weights.sums())?;
            self.forget_batches();
            (loss_scale, overflows) = (Some(smaller), overflows + 1);
            pass = self.pass(completed, loss_scale, requests)?;
            waited += pass.waited;
            laps.extend(&pass.laps);
        }
        let rate = learning_rate(&self.job.recipe.optimizer, completed, self.job.steps);
        // The copy for a slow checkpoint says nothing of this rank's pace.
        let recalled = Instant::now();
        self.replica.recall_loans();
        waited += recalled.elapsed();
        // No later step will show what the last update has done to the weights.
        let is_last = completed + 1 == self.job.steps;
        let before = is_last.then(|| self.loss_of_first_records(&pass.tally)).transpose()?;
        self.update(pass.grad_norm, rate, loss_scale)?;
        self.lap(Work::Optimizer)?;
        let after = is_last.then(|| self.loss_of_first_records(&pass.tally)).transpose()?;
        let loss_rise = before.zip(after).map(|(before, after)| after - before);

        let parts = self.task.loss().parts(&pass.totals, pass.tally.counts());
        let metrics = StepMetrics {
            step: completed + 1,
            loss: finite(parts.iter().map(|(_, part)| part).sum()),
            loss_parts: named(&parts),
            learning_rate: rate,
            grad_norm: finite(pass.grad_norm),
            tokens: pass.tally.tokens(),
            world_size: self.collective.world_size() as u32,
            time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            batch_digest: format!("{:016x}", pass.tally.digest()),
            skipped: !pass.grad_norm.is_finite(),
            loss_rise: loss_rise
                .map(|rise| rise.min(f32::MAX.into()))
                .filter(|&it| it > SMALL_RISE),
            loss_scale: loss_scale.map(|scale| scale.factor),
            overflows,
            profile: mean_seconds(&laps, self.collective.world_size()),
        };
        let computed = started.elapsed().saturating_sub(waited);
        Ok(StepOutcome { metrics, agreed: pass.agreed, computed })
    }

    /// Drops what was queued or decoded for the next step.
    pub fn forget_batches(&mut self) {
        *self.read_ahead = ReadAhead::Nothing;
        self.feed.clear();
    }

    /// The votes and the next batch's tally travel with the gradients, and the totals and the norm
    /// come back with them, so that the host waits for the device only once.
    fn pass(&mut self, completed: u64, scale: Option<LossScale>, own: Requests) -> Result<Pass> {
        let (tally, waited_to_start) = self.batch(completed)?;
        self.compute(completed, tally.counts(), factor(scale))?;
        let next = (completed + 1 < self.job.steps).then(|| self.read_batch(completed + 1));
        self.lap(Work::Input)?;
        let mut counters = match &next {
            Some(Ok(Tally(sums))) => sums.clone(),
            _ => vec![0; tally.0.len()],
        };
        let lacks_next = !matches!(next, Some(Ok(_)));
        counters.extend([own.checkpoint, own.pause, lacks_next].map(u64::from));
        let first_lap = counters.len();
        counters.extend(self.take_laps());
        self.start_stopwatch();

        let (backend, weights) = (&mut *self.replica.backend, &self.replica.weights);
        let (grads, totals) = (weights.grads(), weights.totals());
        let summarise = &mut || backend.start_summary(&grads, &totals);
        let waited = waited_to_start + self.collective.finish(&mut counters, summarise)?;
        self.stopwatch.iter_mut().for_each(|stopwatch| stopwatch.lap(Work::AllReduceWait));
        let summary = backend.summary(&grads, &totals)?;
        self.lap(Work::Optimizer)?;

        let laps = counters.split_off(first_lap);
        let votes = counters.split_off(tally.0.len());
        let [checkpoint, pause, any_lacks_next] = std::array::from_fn(|at| votes[at] > 0);
        match next {
            Some(Err(error)) => *self.read_ahead = ReadAhead::Failed(error),
            _ if any_lacks_next => self.forget_batches(),
            _ => *self.read_ahead = ReadAhead::Decoded(Tally(counters)),
        }
        Ok(Pass {
            tally,
            totals: summary.totals.into_iter().map(f64::from).collect(),
            grad_norm: summary.sum_of_squares.sqrt() / factor(scale),
            agreed: Requests { checkpoint, pause },
            waited,
            laps,
        })
    }

    /// Has the model hold this step's batch. Returns its tally, and how long the others took.
    fn batch(&mut self, completed: u64) -> Result<(Tally, Duration)> {
        match std::mem::take(self.read_ahead) {
            ReadAhead::Decoded(tally) => Ok((tally, Duration::ZERO)),
            ReadAhead::Failed(error) => Err(error),
            ReadAhead::Nothing => {
                let mut tally = self.read_batch(completed)?;
                self.lap(Work::Input)?;
                let started = Instant::now();
                self.collective.sum_counters(&mut tally.0)?;
                self.lap(Work::AllReduceWait)?;
                Ok((tally, started.elapsed()))
            }
        }
    }

    /// Queues the micro-batches, and the all-reduce of their gradients and totals.
    fn compute(&mut self, completed: u64, counts: &[u64], loss_scale: f64) -> Result<()> {
        let (workspace, weights) = (&mut *self.workspace, &self.replica.weights);
        let mut context = Context::new(&mut *self.replica.backend, weights, &workspace.arena);
        (context.loss_scale, context.stopwatch) = (loss_scale as f32, self.stopwatch.as_mut());
        let mut reduction = Reduction::new(self.collective, weights, self.job.allreduce_precision);
        let dropout_key = derive(Stream::Dropout.key(self.job.recipe.seed), completed);
        for records in micro_batches(self.slots.len(), workspace.capacity) {
            let is_last = records.end == self.slots.len();
            let finished = &mut |matrix| if is_last { reduction.finished(matrix) } else { Ok(()) };
            let backward = Backward { dropout_key, counts, finished };
            workspace.model.compute(&mut context, records, Some(backward))?;
        }
        reduction.start_the_rest()?;
        self.lap(Work::AllReduceWait)
    }

    /// Of this rank's first micro-batch, without dropout, and scaled up as if it were the whole batch.
    fn loss_of_first_records(&mut self, tally: &Tally) -> Result<f64> {
        let (workspace, weights) = (&mut *self.workspace, &self.replica.weights);
        let Some(records) = micro_batches(self.slots.len(), workspace.capacity).next() else {
            return Ok(0.0);
        };
        let scale = f64::from(self.job.recipe.global_batch) / records.len() as f64;
        let mut context = Context::new(&mut *self.replica.backend, weights, &workspace.arena);
        context.backend.zero(&weights.totals())?;
        workspace.model.compute(&mut context, records, None)?;
        let parts = self.task.loss().parts(&weights.take_totals(context.backend)?, tally.counts());
        Ok(scale * parts.iter().map(|(_, part)| part).sum::<f64>())
    }

    /// Moves the state on by a step, and leaves the gradients and totals zero.
    fn update(
        &mut self,
        grad_norm: f64,
        learning_rate: f64,
        scale: Option<LossScale>,
    ) -> Result<()> {
        let replica = &mut *self.replica;
        let (before, backend, weights) =
            (replica.standing()?, &mut *replica.backend, &replica.weights);
        if !grad_norm.is_finite() {
            backend.zero(weights.sums())?;
            replica.standing = Some(before.after_skip());
            return Ok(());
        }
        backend.zero(&weights.totals())?;
        // An update that a device error cuts short leaves the state of no step.
        replica.standing = None;
        let (number, loss_scale) = (before.updates + 1, factor(scale));
        let update = Update { number, learning_rate, grad_norm, loss_scale };
        replica.optimizer.update(backend, weights, update)?;
        let scale = scale.map(|scale| scale.after_update(self.job.loss_scaling.window));
        replica.standing = Some(before.after_update(grad_norm, scale));
        Ok(())
    }
}

impl Pass {
    /// Whether a smaller loss scale might help. It cannot mend the forward pass.
    fn overflowed(&self) -> bool {
        !self.grad_norm.is_finite() && self.totals.iter().all(|total| total.is_finite())
    }
}

fn factor(scale: Option<LossScale>) -> f64 {
    scale.map_or(1.0, |scale| scale.factor)
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

fn named(parts: &[(&str, f64)]) -> BTreeMap<String, Option<f64>> {
    parts.iter().map(|&(name, part)| (name.to_owned(), finite(part))).collect()
}
