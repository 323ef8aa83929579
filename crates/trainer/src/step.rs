//! One step: compute, decode the next batch meanwhile, meet the other ranks once, update.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use coord_job::StepMetrics;
use coord_job::random::derive;
use coord_model::{Backward, Network, Profiler, Stream};
use coord_optim::{Update, next_rate};

use crate::buckets::Reduction;
use crate::generation::Joined;
use crate::loader::BatchStats;
use crate::loss_scale::LossScale;
use crate::network_share::{NetworkShare, NetworkWatch};
use crate::replica::Replica;
use crate::state::TrainerState;
use crate::workspace::{Workspace, micro_batches};

// The phases of a profile that lie outside the network.
const ALL_REDUCE_WAIT: &str = "all_reduce_wait";
/// With the gradient's norm.
const OPTIMIZER: &str = "optimizer";
/// Reports, checksums, checkpoints and evaluations.
const BETWEEN_STEPS: &str = "between_steps";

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
    /// One of a generation's first steps has it.
    pub network_share: Option<NetworkShare>,
}

/// A batch whose gradients every rank holds.
struct Pass {
    stats: BatchStats,
    totals: Vec<f64>,
    /// With the loss scale divided out.
    grad_norm: f64,
    agreed: Requests,
    waited: Duration,
    network_share: Option<f64>,
    /// The profile since the last all-reduce, summed over the ranks.
    timings: Vec<u64>,
}

impl Joined<'_> {
    pub fn step(&mut self, requests: Requests) -> Result<StepOutcome> {
        self.charge(BETWEEN_STEPS)?;
        let started = Instant::now();
        let TrainerState { steps: completed, mut loss_scale, learning_rate: last_rate, .. } =
            self.replica.state()?;
        let mut pass = self.pass(completed, loss_scale, requests)?;
        let mut overflows = 0;
        let mut waited = pass.waited;
        let mut timings = pass.timings.clone();
        while let Some(smaller) = loss_scale.and_then(LossScale::halved)
            && pass.overflowed()
        {
            self.replica.backend.zero(self.replica.weights.sums())?;
            self.loader.clear();
            loss_scale = Some(smaller);
            overflows += 1;
            pass = self.pass(completed, loss_scale, requests)?;
            waited += pass.waited;
            timings.extend(&pass.timings);
        }
        let rate = next_rate(&self.job.recipe.optimizer, completed, self.job.steps, last_rate);
        self.network_watch.note(waited, started.elapsed());
        // The copy for a slow checkpoint says nothing of this rank's pace.
        let copying = Instant::now();
        self.replica.detach_views();
        waited += copying.elapsed();
        // No later step will show what the last update has done to the weights.
        let is_last = completed + 1 == self.job.steps;
        let before = is_last.then(|| self.loss_of_first_records(&pass.stats)).transpose()?;
        self.update(pass.grad_norm, rate, loss_scale)?;
        self.charge(OPTIMIZER)?;
        let after = is_last.then(|| self.loss_of_first_records(&pass.stats)).transpose()?;
        let loss_rise = before.zip(after).map(|(before, after)| after - before);

        let parts = self.assembly.scores.loss_parts(&pass.totals, pass.stats.counts());
        let metrics = StepMetrics {
            step: completed + 1,
            loss: finite(self.assembly.scores.loss(&pass.totals, pass.stats.counts())),
            loss_parts: parts.map(|(name, part)| (name.to_owned(), finite(part))).collect(),
            learning_rate: rate,
            grad_norm: finite(pass.grad_norm),
            tokens: pass.stats.tokens().iter().sum(),
            source_tokens: (self.loader.batches.mixture().sources.iter().zip(pass.stats.tokens()))
                .filter_map(|(source, &tokens)| Some((source.name.clone()?, tokens)))
                .collect(),
            model_flops: Some(pass.stats.model_flops()),
            model_flops_per_second: None,
            mfu: None,
            world_size: self.collective.world_size() as u32,
            time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            batch_digest: format!("{:016x}", pass.stats.digest()),
            skipped: !pass.grad_norm.is_finite(),
            loss_rise: loss_rise
                .map(|rise| rise.min(f32::MAX.into()))
                .filter(|&it| it > SMALL_RISE),
            loss_scale: loss_scale.map(|scale| scale.factor),
            overflows,
            profile: self.profiler.mean_seconds(&timings, self.collective.world_size()),
        };
        let computed = started.elapsed().saturating_sub(waited);
        let parts = micro_batches(self.slots.len(), self.workspace.capacity).count();
        let (batch, wire) = (self.job.recipe.global_batch as usize, self.job.allreduce_precision);
        let measured =
            |share| NetworkShare::measured(share, batch, wire, self.collective.world_size(), parts);
        let network_share = pass.network_share.map(measured);
        Ok(StepOutcome { metrics, agreed: pass.agreed, computed, network_share })
    }

    fn charge(&mut self, phase: &str) -> Result<()> {
        self.profiler.charge(&mut *self.replica.backend, phase)
    }

    pub fn read_batch(&mut self, completed: u64) -> Result<BatchStats> {
        self.loader.read(&mut self.workspace.network, self.slots, completed)
    }

    /// The votes, the next batch's numbers and the profile travel with the gradients, and the totals
    /// and the norm come back with them, so that the host waits for the device only once.
    fn pass(&mut self, completed: u64, scale: Option<LossScale>, own: Requests) -> Result<Pass> {
        let (stats, waited_to_start) = self.batch(completed)?;
        self.compute(completed, stats.counts(), factor(scale))?;
        let next = (completed + 1 < self.job.steps).then(|| self.read_batch(completed + 1));
        self.charge(Network::INPUT)?;
        let decoded = next.as_ref().and_then(|next| next.as_ref().ok());
        let mut counters = decoded.cloned().unwrap_or(BatchStats::zero(stats.tokens().len())).0;
        counters.extend([own.checkpoint, own.pause, decoded.is_none()].map(u64::from));
        let first_share = counters.len();
        let world_size = self.collective.world_size();
        counters.extend(self.network_watch.counters(
            self.collective.rank(),
            world_size,
            next.is_none(),
        ));
        let first_timing = counters.len();
        counters.extend(self.profiler.take());
        // A generation's first step is not timed, since it warms up caches and connections.
        if self.job.profile && !self.profiler.is_running() {
            let phases = self.workspace.network.phases();
            *self.profiler =
                Profiler::start(phases.chain([ALL_REDUCE_WAIT, OPTIMIZER, BETWEEN_STEPS]));
        }

        let Replica { backend, weights, .. } = self.replica;
        let summarise = &mut || backend.start_summary(&weights.grads(), &weights.totals());
        let waited = waited_to_start + self.collective.finish(&mut counters, summarise)?;
        self.profiler.charge_now(ALL_REDUCE_WAIT);
        let summary = backend.summary(&weights.grads(), &weights.totals())?;
        self.charge(OPTIMIZER)?;

        let timings = counters.split_off(first_timing);
        let network_share = NetworkWatch::share(&counters.split_off(first_share));
        let votes = counters.split_off(stats.0.len());
        let [checkpoint, pause, any_lacks_next] = std::array::from_fn(|at| votes[at] > 0);
        match next {
            Some(Err(_)) => self.loader.read_ahead = next,
            _ if any_lacks_next => self.loader.clear(),
            _ => self.loader.read_ahead = Some(Ok(BatchStats(counters))),
        }
        Ok(Pass {
            stats,
            totals: summary.totals.into_iter().map(f64::from).collect(),
            grad_norm: summary.sum_of_squares.sqrt() / factor(scale),
            agreed: Requests { checkpoint, pause },
            waited,
            network_share,
            timings,
        })
    }

    /// Has the network hold this step's batch. Returns its numbers, and how long the others took.
    fn batch(&mut self, completed: u64) -> Result<(BatchStats, Duration)> {
        if let Some(stats) = self.loader.read_ahead.take() {
            return Ok((stats?, Duration::ZERO));
        }
        let mut stats = self.read_batch(completed)?;
        self.charge(Network::INPUT)?;
        let started = Instant::now();
        self.collective.sum_counters(&mut stats.0)?;
        self.charge(ALL_REDUCE_WAIT)?;
        Ok((stats, started.elapsed()))
    }

    /// Queues the micro-batches, and the all-reduce of their gradients and totals.
    fn compute(&mut self, completed: u64, counts: &[u64], loss_scale: f64) -> Result<()> {
        let Workspace { network, arena, capacity, .. } = self.workspace;
        let Replica { backend, weights, .. } = self.replica;
        let mut reduction = Reduction::new(self.collective, weights, self.job.allreduce_precision);
        for records in micro_batches(self.slots.len(), *capacity) {
            let is_last = records.end == self.slots.len();
            let backward = Backward {
                dropout_key: derive(Stream::Dropout.key(self.job.recipe.seed), completed),
                counts,
                loss_scale: loss_scale as f32,
                z_loss: self.job.recipe.optimizer.z_loss as f32,
                finished: &mut |matrix| if is_last { reduction.finished(matrix) } else { Ok(()) },
                profiler: self.profiler,
            };
            network.compute(&mut **backend, weights, arena, records, Some(backward))?;
        }
        reduction.start_the_rest()?;
        self.charge(ALL_REDUCE_WAIT)
    }

    /// Of this rank's first micro-batch, without dropout, and scaled up as if it were the whole batch.
    fn loss_of_first_records(&mut self, stats: &BatchStats) -> Result<f64> {
        let Workspace { network, arena, capacity, .. } = self.workspace;
        let Replica { backend, weights, .. } = self.replica;
        let Some(records) = micro_batches(self.slots.len(), *capacity).next() else {
            return Ok(0.0);
        };
        let scale = f64::from(self.job.recipe.global_batch) / records.len() as f64;
        backend.zero(&weights.totals())?;
        network.compute(&mut **backend, weights, arena, records, None)?;
        Ok(scale * self.assembly.scores.loss(&weights.take_totals(&mut **backend)?, stats.counts()))
    }

    /// Moves the state on by a step, and leaves the gradients and totals zero.
    fn update(
        &mut self,
        grad_norm: f64,
        learning_rate: f64,
        scale: Option<LossScale>,
    ) -> Result<()> {
        let before = self.replica.state()?;
        let Replica { backend, weights, optimizer, state, products, .. } = self.replica;
        if !grad_norm.is_finite() {
            backend.zero(weights.sums())?;
            *state = Some(before.after_skip(learning_rate));
            return Ok(());
        }
        backend.zero(&weights.totals())?;
        // An update that a device error cuts short leaves the state of no step.
        *state = None;
        let update = Update {
            number: before.updates + 1,
            learning_rate,
            grad_norm,
            loss_scale: factor(scale),
            products: *products,
        };
        optimizer.update(&mut **backend, weights, update)?;
        let scale = scale.map(|scale| scale.after_update(self.job.loss_scaling.window));
        *state = Some(before.after_update(learning_rate, grad_norm, scale));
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
