//! Reads what the earlier launches of a job have stored in its `coord.toml`.

use std::path::Path;

use anyhow::{Result, ensure};
use coord_job::{OptimizerSpec, Precision, Recipe, Schedule};
use toml::Table;

use crate::file::{FIRST_RANKS_KEY, VERSION_KEY, check_version};
use crate::flags::{EvalOrder, ExportFlags};
use crate::small_file;

pub struct Stored {
    pub(super) global_batch: u32,
    pub(crate) optimizer: OptimizerSpec,
    pub(super) first_ranks: Option<u32>,
    pub(super) precision: Option<Precision>,
    pub(super) export: ExportFlags,
    steps: Option<u64>,
    pub evaluation: Option<StoredEvaluation>,
}

pub struct StoredEvaluation {
    pub eval_file: Vec<String>,
    /// `None` for the releases that stored none, and read the first records.
    pub order: Option<EvalOrder>,
}

impl Stored {
    /// What the job's `recipe` has is taken from that, since a job resumes without the file too.
    pub fn read(path: &Path, recipe: &Recipe) -> Result<Self> {
        let text = small_file::read_text(path).unwrap_or_default();
        let table: Table = text.parse().unwrap_or_default();
        table.get(VERSION_KEY).map(|version| check_version(path, version)).transpose()?;
        let get = |key| table.get(key).cloned();
        let eval_file = get("eval_file").and_then(|list| list.try_into().ok()).unwrap_or_default();
        let order = get("eval_order").map(|name| name.try_into()).transpose().ok();
        // The file may be the user's own, which tells nothing of earlier evaluations.
        let order = order.filter(|_| table.contains_key(FIRST_RANKS_KEY));
        Ok(Self {
            global_batch: recipe.global_batch,
            optimizer: recipe.optimizer.clone(),
            first_ranks: get(FIRST_RANKS_KEY).and_then(|n| n.try_into().ok()).filter(|&n| n > 0),
            precision: get("precision").and_then(|name| name.try_into().ok()),
            export: ExportFlags {
                export_precision: get("export_precision").and_then(|name| name.try_into().ok()),
                max_shard_size: get("max_shard_size").and_then(|size| size.try_into().ok()),
            },
            steps: get("num_train_steps").and_then(|steps| steps.try_into().ok()),
            evaluation: order.map(|order| StoredEvaluation { eval_file, order }),
        })
    }

    /// Refuses to cut the job so short that it would never reach its learning rate.
    pub fn check_length(&self, steps: u64) -> Result<()> {
        let OptimizerSpec { warmup_steps, schedule, .. } = self.optimizer;
        let (Schedule::Wsd { decay_steps, .. }, Some(planned)) = (schedule, self.steps) else {
            return Ok(());
        };
        let least = warmup_steps.saturating_add(decay_steps).min(planned);
        ensure!(
            steps >= least,
            "this job was begun for {planned} steps, with a warm-up of {warmup_steps} and a decay of {decay_steps}, which do not fit into {steps}. Give --num_train_steps {least} or more, or start a shorter job in another --output_dir"
        );
        Ok(())
    }
}
