//! Turns what a dialect stated per GPU or in epochs into the job's own numbers.

use anyhow::{Result, ensure};
use coord_job::{DeviceKind, Gpu, PrecisionRequest, counted};

use super::saved::Earlier;
use crate::cli::dialects::multiplied;
use crate::cli::launch_flags::{LaunchFlags, MAX_STEPS, Precision};
use crate::cli::optimizer_flags::{Scheduler, fits_f32};

/// Makes batches and rates global. Returns the number of ranks that they are made for, which a job
/// keeps from its first launch.
pub fn for_ranks(flags: &mut LaunchFlags, ranks: u32, earlier: Option<&Earlier>) -> Result<u32> {
    if !flags.relative.batch_per_rank {
        return Ok(earlier.and_then(|earlier| earlier.first_ranks).unwrap_or(ranks));
    }
    let per_rank = flags.train_batch_size;
    let factor = match earlier {
        // The user may have made up for the new number of ranks.
        Some(earlier) if per_rank.checked_mul(ranks) != Some(earlier.global_batch) => {
            earlier.first_ranks.unwrap_or((earlier.global_batch / per_rank).max(1))
        }
        _ => ranks,
    };
    flags.train_batch_size = multiplied(per_rank, factor)?;
    if flags.relative.eval_batch_per_rank {
        flags.eval_batch_size = multiplied(flags.eval_batch_size, factor)?;
    }
    if flags.relative.rate_per_rank {
        flags.optimizer.learning_rate *= f64::from(factor);
        ensure!(
            fits_f32(flags.optimizer.learning_rate),
            "--learning_rate times {factor} ranks is more than f32 can hold. Lower it"
        );
    }
    tracing::info!(
        "the global batch is {} ({per_rank} for each of {}{}), and the learning rate {:e}",
        flags.train_batch_size,
        counted(factor, "rank"),
        if factor == ranks { "" } else { ", as at the first launch" },
        flags.optimizer.learning_rate,
    );
    Ok(factor)
}

pub fn precision(
    flags: &mut LaunchFlags,
    device: DeviceKind,
    gpus: &[Gpu],
    earlier: Option<&Earlier>,
) -> Result<coord_job::Precision> {
    use coord_job::Precision::{Bf16, F32, Fp16};
    let sixteen_bits = flags.relative.sixteen_bits;
    let request = match (flags.precision, sixteen_bits) {
        (_, Some(_)) if device == DeviceKind::Cpu => PrecisionRequest::Exactly(F32),
        (Precision::Auto, Some(_)) => PrecisionRequest::Sixteen,
        (Precision::Auto, None) => PrecisionRequest::Auto,
        (Precision::F32, _) => PrecisionRequest::Exactly(F32),
        (Precision::Bf16, _) => PrecisionRequest::Exactly(Bf16),
        (Precision::Fp16, _) => PrecisionRequest::Exactly(Fp16),
    };
    let precision = request.resolve(earlier.and_then(|earlier| earlier.precision), device, gpus)?;
    if let Some(flag) = sixteen_bits.filter(|_| precision == F32) {
        let devices =
            if device == DeviceKind::Cpu { "the CPU computes" } else { "these GPUs compute" };
        tracing::info!("notice: {flag} is ignored: {devices} in f32");
    }
    if (device, flags.precision, precision) == (DeviceKind::Cpu, Precision::Auto, Bf16) {
        tracing::warn!(
            "this job has so far trained in bf16, and goes on in it. On a CPU without AVX512-BF16, \
             --precision f32 is faster"
        );
    }
    flags.precision = match precision {
        F32 => Precision::F32,
        Bf16 => Precision::Bf16,
        Fp16 => Precision::Fp16,
    };
    Ok(precision)
}

/// Turns epochs, and shares of the run, into steps.
pub fn for_data(flags: &mut LaunchFlags, records: u64) -> Result<()> {
    let relative = flags.relative.clone();
    let epoch = records.div_ceil(flags.train_batch_size.into()).max(1);
    let steps = |epochs: Option<u64>| epochs.map(|epochs| epochs.saturating_mul(epoch));
    if let Some(limit) = steps(relative.train_epochs) {
        let last = flags.num_train_steps.unwrap_or(limit).min(limit);
        ensure!(last <= MAX_STEPS, "--max-epoch makes over {MAX_STEPS} steps. Lower it");
        flags.num_train_steps = Some(last);
    }
    if let Some(interval) = steps(relative.epochs_between_checkpoints) {
        flags.save_checkpoints_steps = interval;
    }
    flags.eval_every_steps = flags.eval_every_steps.or(steps(relative.epochs_between_evaluations));
    if let Some(ratio) = relative.warmup_ratio {
        let last = flags.steps();
        flags.optimizer.num_warmup_steps = (ratio * last as f64) as u64;
        if flags.optimizer.lr_scheduler == Scheduler::PolynomialDecay {
            flags.optimizer.total_num_update = Some(last);
        }
    }
    Ok(())
}
