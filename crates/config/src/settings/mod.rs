//! A launch's settings. A dialect makes them, and nothing changes them afterwards.

mod earlier;
mod hyperparameters;
mod job;
mod resolve;
mod stored;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coord_job::{Algorithm, Schedule};
use coord_store::Url;
use serde::Serialize;

use crate::flags::{
    CosineFlags, DecayFlags, EvalOrder, ExportFlags, FaultFlags, LaunchFlags, LossScaleFlags,
    ModelFlags, Optimizer, PlacementFlags, RecordFlags, Scheduler, StepFlags, TextFlags,
    WatchingFlags,
};
pub use earlier::{Stored, StoredEvaluation};
pub(crate) use hyperparameters::{Hyperparameters, Interval, Scaled, Warmup};
pub use resolve::{Ranks, Resolved, Scale, Timeline};

const DEFAULT_DECAY_STEPS: u64 = 1_000_000;

/// What is serialized goes into the job's `coord.toml`, and so has the name of its flag. What
/// depends on the ranks or the data is private, and is read through [`Resolved`].
#[derive(Clone, Serialize)]
pub struct Settings {
    pub input_file: Vec<String>,
    pub eval_file: Vec<String>,
    pub output_dir: PathBuf,
    pub vocab_file: Option<PathBuf>,
    pub init_checkpoint: Option<PathBuf>,
    pub(crate) no_weight_decay_names: Vec<String>,
    #[serde(flatten)]
    pub(crate) hyper: Hyperparameters,
    #[serde(flatten)]
    pub model: ModelFlags,
    #[serde(flatten)]
    pub step: StepFlags,
    #[serde(flatten)]
    pub watching: WatchingFlags,
    #[serde(flatten)]
    pub(crate) cosine: CosineFlags,
    #[serde(flatten)]
    pub(crate) decay: DecayFlags,
    #[serde(flatten)]
    pub(crate) loss_scale: LossScaleFlags,
    #[serde(flatten)]
    pub records: RecordFlags,
    #[serde(flatten)]
    pub text: TextFlags,
    #[serde(flatten)]
    pub placement: PlacementFlags,
    #[serde(flatten)]
    pub faults: FaultFlags,
    #[serde(flatten)]
    pub export: ExportFlags,

    #[serde(skip)]
    pub(crate) do_train: Option<bool>,
    /// If it is not said, a validation split among the input turns evaluation on.
    #[serde(skip)]
    pub do_eval: Option<bool>,
    /// The job ends at this or at `max_epochs`, whichever comes first.
    #[serde(skip)]
    pub(crate) max_steps: Option<u64>,
    #[serde(skip)]
    pub(crate) max_epochs: Option<u64>,
    #[serde(skip)]
    pub(crate) eval_interval: Option<Interval>,
    #[serde(skip)]
    pub(crate) eval_order: EvalOrder,
    /// The flag that asks for 16 bits. A CPU answers it with a notice, not a refusal.
    #[serde(skip)]
    pub(crate) sixteen_bits: Option<&'static str>,
    /// Files that a dialect has inferred, each with what the user can do if it does not exist.
    #[serde(skip)]
    pub inferred_files: Vec<(PathBuf, &'static str)>,
    /// The dialect, if no flag has chosen it. It is mentioned once the job is accepted.
    #[serde(skip)]
    pub unnamed_dialect: Option<&'static str>,
}

impl Settings {
    /// What our own flags say, with a dialect's `defaults` for those that are not given.
    pub(crate) fn new(flags: &LaunchFlags, defaults: Hyperparameters) -> Self {
        Self {
            input_file: flags.input_file.clone(),
            eval_file: flags.evaluation.eval_file.clone(),
            output_dir: flags.output_dir.clone().unwrap_or_default(),
            vocab_file: flags.vocab_file.clone(),
            init_checkpoint: flags.init_checkpoint.clone(),
            no_weight_decay_names: flags.optimizer.no_weight_decay_names.clone(),
            hyper: defaults.overridden_by(flags),
            model: flags.model.clone(),
            step: flags.step.clone(),
            watching: flags.watching.clone(),
            cosine: flags.optimizer.cosine,
            decay: flags.optimizer.decay,
            loss_scale: flags.optimizer.loss_scale,
            records: flags.records,
            text: flags.text.clone(),
            placement: flags.placement.clone(),
            faults: flags.faults.clone(),
            export: flags.export,
            do_train: flags.do_train,
            do_eval: flags.evaluation.do_eval,
            max_steps: flags.num_train_steps,
            max_epochs: None,
            eval_interval: flags.evaluation.eval_every_steps.map(Interval::Steps),
            eval_order: flags.evaluation.eval_order,
            sixteen_bits: None,
            inferred_files: Vec::new(),
            unnamed_dialect: None,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.hyper.lr_scheduler == Scheduler::PolynomialDecay
                || self.decay == DecayFlags::default(),
            "--total_num_update, --end_learning_rate and --power shape one schedule only. Give --lr_scheduler polynomial_decay, or leave them out"
        );
        ensure!(
            !self.output_dir.as_os_str().is_empty(),
            "--output_dir is missing. Name a folder for the job, there or in coord.toml"
        );
        ensure!(
            self.trains() || self.asks_for_evaluation(),
            "At least one of --do_train and --do_eval must be True"
        );
        ensure!(
            !self.watching.tensorboard_logdir.as_ref().is_some_and(Url::is_one),
            "--tensorboard_logdir cannot be in S3. Name a folder of this machine"
        );
        Ok(())
    }

    /// The checks that wait for the model, since it may choose the optimizer and the schedule.
    pub(crate) fn check_optimizer(&self) -> Result<()> {
        let Hyperparameters { optimizer, lr_scheduler, adam_betas, .. } = self.hyper;
        ensure!(
            lr_scheduler == Scheduler::Wsd || self.cosine.num_decay_steps.is_none(),
            "--num_decay_steps shapes one schedule only. Give --lr_scheduler wsd, or leave it out"
        );
        ensure!(
            matches!(lr_scheduler, Scheduler::Cosine | Scheduler::Wsd)
                || self.cosine.min_lr_ratio.is_none(),
            "--min_lr_ratio shapes two schedules only. Give --lr_scheduler cosine or wsd, or leave it out"
        );
        ensure!(
            optimizer != Optimizer::Adamw || adam_betas.iter().all(|&beta| (beta as f32) < 1.0),
            "--adam_betas has a number that f32 rounds to 1. Lower it"
        );
        Ok(())
    }

    /// Fills in what a `stored` job keeps until a flag says otherwise.
    pub(crate) fn keeping(mut self, stored: Option<&Stored>) -> Self {
        let Some(Stored { optimizer, export, .. }) = stored else { return self };
        self.export.export_precision = self.export.export_precision.or(export.export_precision);
        self.export.max_shard_size = self.export.max_shard_size.or(export.max_shard_size);
        // It was made for the job's first length, and is part of its recipe.
        if let Schedule::Wsd { decay_steps, .. } = optimizer.schedule
            && self.hyper.lr_scheduler == Scheduler::Wsd
        {
            self.cosine.num_decay_steps.get_or_insert(decay_steps);
        }
        self
    }

    /// As in Google's script, `--do_eval` alone only evaluates; but a length asks for training.
    pub fn trains(&self) -> bool {
        let has_length = self.max_steps.is_some() || self.max_epochs.is_some();
        self.do_train.unwrap_or(self.do_eval != Some(true) || has_length)
    }

    pub(crate) fn asks_for_evaluation(&self) -> bool {
        self.do_eval.unwrap_or(!self.eval_file.is_empty() || self.eval_interval.is_some())
    }

    pub fn algorithm(&self) -> Algorithm {
        self.hyper.optimizer.algorithm()
    }

    pub fn seed(&self) -> u64 {
        self.hyper.seed
    }
}

impl DecayFlags {
    pub(crate) fn steps(self) -> u64 {
        self.total_num_update.unwrap_or(DEFAULT_DECAY_STEPS)
    }
}
