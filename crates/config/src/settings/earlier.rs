//! The settings of a job that has begun: its recipe, and what its `coord.toml` adds to that.

use std::path::Path;

use anyhow::{Result, ensure};
use coord_job::{Algorithm, DeviceKind, Fork, OptimizerSpec, Precision, Recipe, Schedule};
use serde::de::DeserializeOwned;
use toml::Table;

use super::{Derived, Hyperparameters, Scaled, Warmup};
use crate::file::{FIRST_RANKS_KEY, VERSION_KEY, check_version};
use crate::flags::{EvalOrder, ExportFlags, Optimizer, Scheduler};
use crate::small_file;

#[derive(Clone)]
pub struct Stored {
    pub(super) global_batch: u32,
    pub(super) optimizer: OptimizerSpec,
    seed: u64,
    /// Where the job that is being launched begins, if not at step 0.
    pub fork: Option<Fork>,
    /// Whether these are the settings of the job that it is now being forked from.
    pub is_parent: bool,
    /// Empty unless a launch wrote the file. The user's own tells nothing of earlier launches.
    saved: Table,
    pub(super) steps: Option<u64>,
}

pub struct StoredEvaluation {
    pub eval_file: Vec<String>,
    /// `None` for the releases that stored none, and read the first records.
    pub order: Option<EvalOrder>,
}

impl Stored {
    /// A job resumes without the file too. `last_step` is its length according to its status.
    pub fn read(path: &Path, recipe: &Recipe, last_step: Option<u64>) -> Result<Self> {
        let text = small_file::read_text(path).unwrap_or_default();
        let table: Table = text.parse().unwrap_or_default();
        table.get(VERSION_KEY).map(|version| check_version(path, version)).transpose()?;
        let mut stored = Self {
            global_batch: recipe.global_batch,
            optimizer: recipe.optimizer.clone(),
            seed: recipe.seed,
            fork: recipe.fork.clone(),
            is_parent: false,
            saved: if table.contains_key(FIRST_RANKS_KEY) { table } else { Table::new() },
            steps: None,
        };
        stored.steps = stored.get("num_train_steps").or(last_step);
        Ok(stored)
    }

    pub(super) fn is_saved(&self) -> bool {
        !self.saved.is_empty()
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.saved.get(key)?.clone().try_into().ok()
    }

    pub(super) fn first_ranks(&self) -> Option<u32> {
        self.get(FIRST_RANKS_KEY).filter(|&ranks| ranks > 0)
    }

    pub(super) fn precision(&self) -> Option<Precision> {
        self.get("precision")
    }

    pub fn is_on_wgpu(&self) -> bool {
        self.get("device") == Some(DeviceKind::Wgpu)
    }

    pub(super) fn export(&self) -> ExportFlags {
        ExportFlags {
            export_precision: self.get("export_precision"),
            max_shard_size: self.get("max_shard_size"),
        }
    }

    /// The step that it was last to train to.
    pub fn steps(&self) -> Option<u64> {
        self.steps
    }

    pub fn evaluation(&self) -> Option<StoredEvaluation> {
        self.is_saved().then(|| StoredEvaluation {
            eval_file: self.get("eval_file").unwrap_or_default(),
            order: self.get("eval_order"),
        })
    }

    /// `others` are for what the job has not stored.
    pub(crate) fn as_defaults(&self, others: Hyperparameters) -> Hyperparameters {
        let optimizer = &self.optimizer;
        let switch = |key, usual: bool| self.get(key).unwrap_or(usual && !self.is_saved());
        Hyperparameters {
            seed: self.seed,
            optimizer: match optimizer.algorithm {
                Algorithm::GoogleAdam => Optimizer::GoogleAdam,
                Algorithm::UniCoreAdam => Optimizer::UnicoreAdam,
                Algorithm::Lamb => Optimizer::Lamb,
                Algorithm::AdamW => Optimizer::Adamw,
                Algorithm::Muon => Optimizer::Muon,
            },
            lr_scheduler: match optimizer.schedule {
                Schedule::Linear => Scheduler::Linear,
                Schedule::LinearFromPeak => Scheduler::LinearFromPeak,
                Schedule::SquareRoot => Scheduler::SquareRoot,
                Schedule::Polynomial { .. } => Scheduler::PolynomialDecay,
                Schedule::Constant => Scheduler::Fixed,
                Schedule::Cosine { .. } => Scheduler::Cosine,
                Schedule::Wsd { .. } => Scheduler::Wsd,
            },
            adam_betas: [optimizer.beta1, optimizer.beta2],
            adam_eps: optimizer.epsilon,
            weight_decay: optimizer.weight_decay,
            clip_norm: optimizer.clip_norm,
            z_loss: optimizer.z_loss,
            warmup: Warmup::Steps(optimizer.warmup_steps),
            eval_batch: self.get("eval_batch_size").map_or(others.eval_batch, Scaled::global),
            eval_on_start: switch("eval_on_start", others.eval_on_start),
            keep_best_checkpoint: switch("keep_best_checkpoint", others.keep_best_checkpoint),
            derived: Derived::ALL,
            ..others
        }
    }

    /// Refuses to cut the job so short that it would never reach its learning rate.
    pub(super) fn check_length(&self, steps: u64) -> Result<()> {
        if let Some(Fork { step, .. }) = self.fork.as_ref().filter(|_| self.is_parent) {
            ensure!(
                steps > *step,
                "the fork starts at step {step}, and would end at step {steps}. Give it a greater length, such as --num_train_steps {}; lengths count from the first job's start",
                2 * step
            );
            return Ok(());
        }
        let OptimizerSpec { warmup_steps, schedule, .. } = self.optimizer;
        let (Schedule::Wsd { decay_steps, .. }, Some(planned)) = (schedule, self.steps) else {
            return Ok(());
        };
        let least = warmup_steps.saturating_add(decay_steps).min(planned);
        ensure!(
            steps >= least,
            "this job was begun for {planned} steps, with a warm-up of {warmup_steps} and a decay of {decay_steps}, which do not fit into {steps}. Give --num_train_steps {least} or more, or fork a shorter job from a checkpoint with --fork_from"
        );
        Ok(())
    }
}
