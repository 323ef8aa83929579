//! Resolves what depends on the ranks, the data or an earlier launch into the job's own numbers.

use std::fmt;

use anyhow::{Result, ensure};
use coord_job::Precision::{Bf16, F32, Fp16};
use coord_job::{DeviceKind, Gpu, PrecisionRequest, counted};
use serde::Serialize;

use super::{Interval, Settings, Stored, Warmup};
use crate::flags::{AllreducePrecision, EvalOrder, EvalSteps, Precision, Scheduler};
use crate::notices::Notices;
use crate::values::{MAX_STEPS, fits_f32, multiplied};

const DEFAULT_STEPS: u64 = 100_000;
/// The share of a run over which WSD decays, as in SmolLM2.
const DECAY_SHARE: f64 = 0.2;

pub struct Ranks {
    pub count: usize,
    pub device: DeviceKind,
    pub gpus: Vec<Gpu>,
    /// False while a host that the job has lost is still away.
    pub are_all_there: bool,
}

impl fmt::Display for Ranks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.device == DeviceKind::Cuda { "GPU" } else { "CPU rank" };
        formatter.write_str(&counted(self.count, noun))
    }
}

/// Its fields have the names of their flags, under which the job's `coord.toml` stores them.
#[derive(Serialize)]
pub struct Resolved {
    #[serde(flatten)]
    pub scale: Scale,
    #[serde(flatten)]
    pub timeline: Timeline,
    pub do_eval: bool,
    pub eval_order: EvalOrder,
}

/// What follows from the ranks. Batches and the rate are global.
#[derive(Serialize)]
pub struct Scale {
    /// The number of ranks that the others are made for, which a job keeps from its first launch.
    #[serde(skip)]
    pub first_ranks: u32,
    pub train_batch_size: u32,
    pub eval_batch_size: u32,
    pub learning_rate: f64,
    pub precision: coord_job::Precision,
}

/// What follows from the size of the data. All of it is in steps.
#[derive(Serialize)]
pub struct Timeline {
    pub num_train_steps: u64,
    pub num_warmup_steps: u64,
    pub num_decay_steps: Option<u64>,
    pub total_num_update: Option<u64>,
    pub save_checkpoints_steps: u64,
    pub eval_every_steps: Option<u64>,
}

impl Settings {
    /// Refuses ranks that the job cannot run on.
    pub fn scale(
        &self,
        ranks: &Ranks,
        stored: Option<&Stored>,
        notices: &mut Notices,
    ) -> Result<Scale> {
        let hyper = &self.hyper;
        let first_ranks = self.first_ranks(ranks.count as u32, stored);
        // Nothing is multiplied unless the training batch is.
        let factor =
            |per_rank| if per_rank && hyper.train_batch.per_rank { first_ranks } else { 1 };
        let train_batch_size = multiplied(hyper.train_batch.value, factor(true))?;
        let eval_batch_size =
            multiplied(hyper.eval_batch.value, factor(hyper.eval_batch.per_rank))?;
        let learning_rate =
            hyper.learning_rate.value * f64::from(factor(hyper.learning_rate.per_rank));
        ensure!(
            fits_f32(learning_rate),
            "--learning_rate times {first_ranks} ranks is more than f32 can hold. Lower it"
        );
        if hyper.train_batch.per_rank {
            notices.info(format!(
                "the global batch is {train_batch_size} ({} for each of {}{}), and the learning rate {learning_rate:e}",
                hyper.train_batch.value,
                counted(first_ranks, "rank"),
                if first_ranks as usize == ranks.count { "" } else { ", as at the first launch" },
            ));
        }
        let precision = self.precision(ranks, stored, notices)?;
        self.check_ranks(ranks, train_batch_size)?;
        Ok(Scale { first_ranks, train_batch_size, eval_batch_size, learning_rate, precision })
    }

    fn first_ranks(&self, ranks: u32, stored: Option<&Stored>) -> u32 {
        let Some(stored) = stored else { return ranks };
        let batch = self.hyper.train_batch;
        if !batch.per_rank {
            stored.first_ranks.unwrap_or(ranks)
        } else if batch.value.checked_mul(ranks) == Some(stored.global_batch) {
            // The user may have made up for the new number of ranks.
            ranks
        } else {
            stored.first_ranks.unwrap_or((stored.global_batch / batch.value).max(1))
        }
    }

    fn precision(
        &self,
        ranks: &Ranks,
        stored: Option<&Stored>,
        notices: &mut Notices,
    ) -> Result<coord_job::Precision> {
        let is_cpu = ranks.device == DeviceKind::Cpu;
        let request = match (self.hyper.precision, self.sixteen_bits) {
            (_, Some(_)) if is_cpu => PrecisionRequest::Exactly(F32),
            (Precision::Auto, Some(_)) => PrecisionRequest::Sixteen,
            (Precision::Auto, None) => PrecisionRequest::Auto,
            (Precision::F32, _) => PrecisionRequest::Exactly(F32),
            (Precision::Bf16, _) => PrecisionRequest::Exactly(Bf16),
            (Precision::Fp16, _) => PrecisionRequest::Exactly(Fp16),
        };
        let stored = stored.and_then(|stored| stored.precision);
        let precision = request.resolve(stored, ranks.device, &ranks.gpus)?;
        if let Some(flag) = self.sixteen_bits.filter(|_| precision == F32) {
            let why = if is_cpu { "the CPU computes in f32" } else { "these GPUs compute in f32" };
            notices.ignored(flag, why);
        }
        if is_cpu && self.hyper.precision == Precision::Auto && precision == Bf16 {
            notices.warn(
                "this job has so far trained in bf16, and goes on in it. On a CPU without \
                 AVX512-BF16, --precision f32 is faster",
            );
        }
        Ok(precision)
    }

    fn check_ranks(&self, ranks: &Ranks, train_batch_size: u32) -> Result<()> {
        let min_ranks = self.faults.min_ranks;
        ensure!(
            ranks.count >= min_ranks as usize || !ranks.are_all_there,
            "--min_ranks is {min_ranks}, but the job has {ranks}. Add hosts, or lower it"
        );
        ensure!(
            !self.trains() || train_batch_size as usize >= ranks.count,
            "--train_batch_size {train_batch_size} is the batch of all ranks together, too small for {ranks}. Raise it to {} or more",
            ranks.count
        );
        ensure!(
            self.placement.allreduce_precision == AllreducePrecision::F32
                || ranks.device == DeviceKind::Cpu,
            "--allreduce_precision bf16 is for CPU ranks, and GPUs sum their gradients in f32. Give \
             --allreduce_precision f32"
        );
        if let Some(slice) = ranks.gpus.iter().find(|gpu| gpu.uuid.starts_with("MIG-")) {
            ensure!(
                ranks.count == 1,
                "the job has {ranks}, and {} is a MIG slice, which NCCL cannot join to another GPU. \
                 Train on the slice alone (--ranks 1, or one host that offers only it), or name only \
                 whole GPUs in CUDA_VISIBLE_DEVICES",
                slice.uuid
            );
        }
        Ok(())
    }

    /// Turns epochs of so many `records`, and shares of the run, into steps.
    pub fn timeline(&self, scale: &Scale, records: u64) -> Result<Timeline> {
        let epoch = records.div_ceil(scale.train_batch_size.into()).max(1);
        let in_steps = |interval| match interval {
            Interval::Steps(steps) => steps,
            Interval::Epochs(epochs) => epochs.saturating_mul(epoch),
        };
        let limits = [self.max_steps, self.max_epochs.map(Interval::Epochs).map(in_steps)];
        let num_train_steps = limits.into_iter().flatten().min().unwrap_or(DEFAULT_STEPS);
        ensure!(num_train_steps <= MAX_STEPS, "--max-epoch makes over {MAX_STEPS} steps. Lower it");
        let decays = self.hyper.lr_scheduler == Scheduler::PolynomialDecay;
        let part = |share: f64| (share * num_train_steps as f64) as u64;
        let (num_warmup_steps, total_num_update) = match self.hyper.warmup {
            Warmup::Steps(steps) => (steps, self.decay.total_num_update),
            // As in Uni-Core, the decay then ends with the run.
            Warmup::ShareOfRun(share) => (part(share), decays.then_some(num_train_steps)),
            Warmup::ShareUpTo { share, most_steps } => {
                (part(share).min(most_steps), self.decay.total_num_update)
            }
        };
        let usual_decay = part(DECAY_SHARE).min(num_train_steps.saturating_sub(num_warmup_steps));
        let num_decay_steps = (self.hyper.lr_scheduler == Scheduler::Wsd)
            .then(|| self.cosine.num_decay_steps.unwrap_or(usual_decay));
        Ok(Timeline {
            num_train_steps,
            num_warmup_steps,
            num_decay_steps,
            total_num_update,
            save_checkpoints_steps: in_steps(self.hyper.checkpoint_interval),
            eval_every_steps: self.eval_interval.map(in_steps),
        })
    }

    /// `has_split` says whether the input has a validation split that is to be evaluated.
    pub fn evaluates(&self, has_split: bool, notices: &mut Notices) -> bool {
        let evaluates = has_split || self.asks_for_evaluation();
        if !evaluates && !self.eval_file.is_empty() {
            notices.ignored("--eval_file", "evaluation is turned off");
        }
        if !evaluates && matches!(self.eval_interval, Some(Interval::Steps(_))) {
            notices.ignored("--eval_every_steps", "evaluation is turned off");
        }
        evaluates
    }

    /// The most batches to evaluate, or `None` for every record once.
    pub fn eval_steps(&self) -> Option<u64> {
        match self.hyper.max_eval_steps {
            EvalSteps::All => None,
            EvalSteps::Batches(batches) => Some(batches),
        }
    }

    /// `so_far` is how a stored job has evaluated the same files. It goes on so unless it is told
    /// otherwise, to keep its scores comparable.
    pub fn eval_order(&self, so_far: Option<EvalOrder>) -> EvalOrder {
        let mut wishes = [self.eval_order].into_iter().chain(so_far.filter(|_| self.trains()));
        wishes.find(|&order| order != EvalOrder::Auto).unwrap_or(self.hyper.auto_eval_order)
    }
}
