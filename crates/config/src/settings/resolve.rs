//! Resolves what depends on the ranks, the data or an earlier launch into the job's own numbers.

use std::fmt;

use anyhow::{Result, ensure};
use coord_job::Precision::{Bf16, F32, Fp16};
use coord_job::{DeviceKind, Gpu, PrecisionRequest, counted};
use serde::Serialize;

use super::rules::{self, Sizes};
use super::{Interval, Scaled, Settings};
use crate::flags::{EvalOrder, Precision};
use crate::notices::Notices;
use crate::values::{fits_f32, multiplied};

pub struct Ranks {
    pub count: usize,
    pub device: DeviceKind,
    pub gpus: Vec<Gpu>,
    /// False while a host that the job has lost is still away.
    pub are_all_there: bool,
}

impl fmt::Display for Ranks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.device == DeviceKind::Cpu { "CPU rank" } else { "GPU" };
        formatter.write_str(&counted(self.count, noun))
    }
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
    /// wgpu is stored in place of `auto`, which might not choose it again.
    pub device: Option<DeviceKind>,
}

impl Settings {
    /// With the batch and the rate that a new job derives from `sizes`, if no flag has given them.
    pub fn sized(&self, sizes: &Sizes) -> Self {
        let mut sized = self.clone();
        let hyper = &mut sized.hyper;
        if self.derives_batch() {
            hyper.train_batch =
                Scaled::global(sizes.batch(self.asked_tokens(sizes), self.max_steps));
        }
        if hyper.derived.rate && self.stored.is_none() {
            let rate = sizes.learning_rate(self.algorithm(), hyper.train_batch.value);
            hyper.learning_rate = Scaled::global(rate);
        }
        sized
    }

    /// Whether the batch is not known before the data is.
    pub fn derives_batch(&self) -> bool {
        self.hyper.derived.batch && self.stored.is_none()
    }

    /// Whether anything depends on how many tokens the records hold.
    pub fn counts_tokens(&self) -> bool {
        self.hyper.derived.others || self.length.is_some() || !self.sources.source.is_empty()
    }

    /// The share of raw text to hold out unless a flag names one. `bytes` is the size of the
    /// smallest source that needs it.
    pub fn usual_eval_fraction(&self, bytes: Option<u64>) -> f64 {
        let has_default = self.hyper.derived.others || !self.sources.source.is_empty();
        let is_usual = has_default && self.trains() && self.do_eval != Some(false);
        bytes.filter(|_| is_usual).map_or(0.0, rules::eval_fraction)
    }

    /// Refuses ranks that the job cannot run on.
    pub fn scale(&self, ranks: &Ranks, notices: &mut Notices) -> Result<Scale> {
        let hyper = &self.hyper;
        let first_ranks = self.first_ranks(ranks.count as u32);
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
        let precision = self.precision(ranks, notices)?;
        self.check_ranks(ranks, train_batch_size)?;
        let device = Some(ranks.device).filter(|&it| it == DeviceKind::Wgpu);
        Ok(Scale {
            first_ranks,
            train_batch_size,
            eval_batch_size,
            learning_rate,
            precision,
            device,
        })
    }

    fn first_ranks(&self, ranks: u32) -> u32 {
        let Some(stored) = &self.stored else { return ranks };
        let batch = self.hyper.train_batch;
        if !batch.per_rank {
            stored.first_ranks().unwrap_or(ranks)
        } else if batch.value.checked_mul(ranks) == Some(stored.global_batch) {
            // The user may have made up for the new number of ranks.
            ranks
        } else {
            stored.first_ranks().unwrap_or((stored.global_batch / batch.value).max(1))
        }
    }

    fn precision(&self, ranks: &Ranks, notices: &mut Notices) -> Result<coord_job::Precision> {
        let is_cpu = ranks.device == DeviceKind::Cpu;
        let request = match (self.hyper.precision, self.sixteen_bits) {
            (_, Some(_)) if is_cpu => PrecisionRequest::Exactly(F32),
            (Precision::Auto, Some(_)) => PrecisionRequest::Sixteen,
            (Precision::Auto, None) => PrecisionRequest::Auto,
            (Precision::F32, _) => PrecisionRequest::Exactly(F32),
            (Precision::Bf16, _) => PrecisionRequest::Exactly(Bf16),
            (Precision::Fp16, _) => PrecisionRequest::Exactly(Fp16),
        };
        let stored = self.stored.as_ref().and_then(|stored| stored.precision());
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
        // A derived batch never follows the ranks, so those that it has no record for are spares.
        let began_with_spares = self.stored.as_ref().is_some_and(|stored| {
            stored.global_batch == train_batch_size && stored.first_ranks() > Some(train_batch_size)
        });
        let takes_spares = self.derives_batch() || began_with_spares;
        ensure!(
            !self.trains() || train_batch_size as usize >= ranks.count || takes_spares,
            "--train_batch_size {train_batch_size} is the batch of all ranks together, too small for {ranks}. Raise it to {} or more",
            ranks.count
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

    /// `has_held_out` says whether the input brings held-out data, or some was taken from it.
    pub fn evaluates(&self, has_held_out: bool, notices: &mut Notices) -> bool {
        let has_scores = has_held_out || !self.sources.source.is_empty();
        let evaluates = has_scores && self.do_eval != Some(false) || self.asks_for_evaluation();
        if !evaluates && !self.eval_file.is_empty() {
            notices.ignored("--eval_file", "evaluation is turned off");
        }
        if !evaluates && matches!(self.eval_interval, Some(Interval::Steps(_))) {
            notices.ignored("--eval_every_steps", "evaluation is turned off");
        }
        evaluates
    }

    /// `so_far` is how a stored job has evaluated the same files. It goes on so unless it is told
    /// otherwise, to keep its scores comparable.
    pub fn eval_order(&self, so_far: Option<EvalOrder>) -> EvalOrder {
        let mut wishes = [self.eval_order].into_iter().chain(so_far.filter(|_| self.trains()));
        wishes.find(|&order| order != EvalOrder::Auto).unwrap_or(self.hyper.auto_eval_order)
    }
}
