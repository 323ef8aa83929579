//! One step: compute, decode the next batch meanwhile, meet the other ranks once, update.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use coord_compute::Backend;
use coord_job::random::derive;
use coord_job::{StepMetrics, ZeroStage};
use coord_model::{Backward, Network, Parameter, Parameters, Profiler, Stream};
use coord_optim::next_rate;

use crate::buckets::Reduction;
use crate::generation::{Joined, Prepared};
use crate::loader::BatchStats;
use crate::loss_scale::LossScale;
use crate::network_share::{NetworkShare, NetworkWatch};
use crate::replica::{Decision, Replica};
use crate::sharded::{self, Gathering};
use crate::state::TrainerState;
use crate::workspace::{Workspace, cut_evenly, micro_batches};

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
    /// Copy the pieces to the hosts' memory.
    pub backup: bool,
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
            self.replica.zero_grads()?;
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

        let parts = self.assembly.scores.loss_parts(&pass.totals, pass.stats.counts());
        let mut metrics = StepMetrics {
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
            launch_seconds: None,
            batch_digest: format!("{:016x}", pass.stats.digest()),
            skipped: !pass.grad_norm.is_finite(),
            loss_rise: None,
            loss_scale: loss_scale.map(|scale| scale.factor),
            overflows,
            profile: self.profiler.mean_seconds(&timings, self.collective.world_size()),
        };
        let decision = Decision { grad_norm: pass.grad_norm, learning_rate: rate, loss_scale };
        if self.replica.shards.is_some() {
            // An update cannot be undone, and the state of a step is whole only if all have applied
            // it. So none begins before all could finish it alone.
            *self.prepared = Some(Prepared { decision, metrics: metrics.clone() });
            let waiting = Instant::now();
            self.collective.barrier()?;
            waited += waiting.elapsed();
            *self.prepared = None;
        }
        self.replica.update(self.job, decision)?;
        self.charge(OPTIMIZER)?;
        let after = match is_last.then(|| self.loss_of_first_records(&pass.stats)).transpose() {
            // Sharded ranks need each other for that, and the step stands even if one is lost by now.
            Err(error) if self.replica.shards.is_some() => {
                tracing::warn!("the last update could not be checked: {error:#}");
                None
            }
            after => after?,
        };
        let rise = before.zip(after).map(|(before, after)| (after - before).min(f32::MAX.into()));
        metrics.loss_rise = rise.filter(|&rise| rise > SMALL_RISE);

        let computed = started.elapsed().saturating_sub(waited);
        let parts = self.micro_batches;
        let (batch, wire) = (self.job.recipe.global_batch as usize, self.job.allreduce_precision);
        let measured =
            |share| NetworkShare::measured(share, batch, wire, self.collective.world_size(), parts);
        let mut network_share = pass.network_share.map(measured);
        // There every further micro-batch brings a wait of its own.
        if self.job.zero_stage == ZeroStage::Full && parts > 1 {
            network_share.iter_mut().for_each(|it| it.hiding_batch = None);
        }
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
        let factor = LossScale::factor_of(scale);
        let mut waited = waited_to_start + self.compute(completed, stats.counts(), factor)?;
        let next = (completed + 1 < self.job.steps).then(|| self.read_batch(completed + 1));
        self.charge(Network::INPUT)?;
        let decoded = next.as_ref().and_then(|next| next.as_ref().ok());
        let mut counters = decoded.cloned().unwrap_or(BatchStats::zero(stats.tokens().len())).0;
        counters.extend([own.checkpoint, own.pause, own.backup, decoded.is_none()].map(u64::from));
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

        let Replica { backend, weights, shards, .. } = self.replica;
        let summarise = &mut || backend.start_summary(&weights.grads(), &weights.totals());
        waited += self.collective.finish(&mut counters, summarise)?;
        self.profiler.charge_now(ALL_REDUCE_WAIT);
        let mut summary = backend.summary(&weights.grads(), &weights.totals())?;
        if let Some(shards) = shards {
            summary.sum_of_squares += shards.sum_of_squares(&mut **backend, self.collective)?;
        }
        self.charge(OPTIMIZER)?;

        let timings = counters.split_off(first_timing);
        let network_share = NetworkWatch::share(&counters.split_off(first_share));
        let votes = counters.split_off(stats.0.len());
        let [checkpoint, pause, backup, any_lacks_next] = std::array::from_fn(|at| votes[at] > 0);
        match next {
            Some(Err(_)) => self.loader.read_ahead = next,
            _ if any_lacks_next => self.loader.clear(),
            _ => self.loader.read_ahead = Some(Ok(BatchStats(counters))),
        }
        Ok(Pass {
            stats,
            totals: summary.totals.into_iter().map(f64::from).collect(),
            grad_norm: summary.sum_of_squares.sqrt() / factor,
            agreed: Requests { checkpoint, pause, backup },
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

    /// Queues the micro-batches, and the sums of their gradients and totals over the ranks. Returns
    /// how long it has waited for the others meanwhile.
    fn compute(&mut self, completed: u64, counts: &[u64], loss_scale: f64) -> Result<Duration> {
        let Workspace { network, arena, .. } = self.workspace;
        let Replica { backend, weights, shards, .. } = self.replica;
        let (backend, weights, wire) = (&mut **backend, &*weights, self.job.allreduce_precision);
        let mut run = |backend: &mut dyn Backend,
                       parameters: &mut dyn Parameters,
                       records,
                       finished: &mut dyn FnMut(Parameter) -> Result<()>| {
            let backward = Backward {
                dropout_key: derive(Stream::Dropout.key(self.job.recipe.seed), completed),
                counts,
                loss_scale: loss_scale as f32,
                z_loss: self.job.recipe.optimizer.z_loss as f32,
                finished,
                profiler: self.profiler,
            };
            network.compute(backend, parameters, arena, records, Some(backward))
        };
        let parts = cut_evenly(self.slots.len(), self.micro_batches).zip(1..);
        let parts = parts.map(|(records, number)| (records, number == self.micro_batches));
        let mut waited = Duration::ZERO;
        if let Some(shards) = shards {
            for (records, is_last) in parts {
                let pass = sharded::Pass::Training { wire, is_last };
                let mut gathering = Gathering::new(shards, weights, self.collective, pass)?;
                run(backend, &mut gathering, records, &mut |_| Ok(()))?;
                waited += gathering.finish(backend)?;
            }
            Reduction::new(self.collective, weights, wire).start_the_rest()?;
        } else {
            let mut reduction = Reduction::new(self.collective, weights, wire);
            for (records, is_last) in parts {
                let finished = &mut |it| if is_last { reduction.finished(it) } else { Ok(()) };
                run(backend, &mut &*weights, records, finished)?;
            }
            reduction.start_the_rest()?;
        }
        // The device works while the next batch is read.
        backend.flush()?;
        self.charge(ALL_REDUCE_WAIT).map(|()| waited)
    }

    /// Of this rank's first micro-batch, without dropout, and scaled up as if it were the whole batch.
    fn loss_of_first_records(&mut self, stats: &BatchStats) -> Result<f64> {
        let records =
            micro_batches(self.slots.len(), self.workspace.capacity).next().unwrap_or(0..0);
        let scale = f64::from(self.job.recipe.global_batch) / records.len().max(1) as f64;
        self.replica.backend.zero(&self.replica.weights.totals())?;
        self.infer(records)?;
        if self.replica.shards.is_some() {
            // What was gathered is not to be trusted before this.
            self.collective.wait()?;
        }
        let totals = self.replica.weights.take_totals(&mut *self.replica.backend)?;
        Ok(scale * self.assembly.scores.loss(&totals, stats.counts()))
    }
}

impl Pass {
    /// Whether a smaller loss scale might help. It cannot mend the forward pass.
    fn overflowed(&self) -> bool {
        !self.grad_norm.is_finite() && self.totals.iter().all(|total| total.is_finite())
    }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}
