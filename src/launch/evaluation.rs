//! Which records a launch evaluates, and whether its model is trained on them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use coord_coordinator::folder::{EVALUATIONS_FILE, JobFolder};
use coord_job::{DataSpec, EvalOrder as Order, Evaluation};
use coord_records::Dataset;
use toml::Table;

use super::inputs::Inputs;
use super::saved::{self, Earlier};
use crate::cli::config_file::FIRST_RANKS_KEY;
use crate::cli::launch_flags::{EvalOrder, EvalSteps, LaunchFlags};

/// How a stored job has evaluated so far. It goes on so, to keep its scores comparable.
pub struct Precedent {
    eval_file: Vec<String>,
    /// `None` for the releases that stored none, and read the first records.
    order: Option<EvalOrder>,
}

impl Precedent {
    /// `settings` are those in the job's folder.
    pub fn read(folder: &JobFolder, settings: &Table) -> Option<Self> {
        let log = folder.path().join(EVALUATIONS_FILE).metadata();
        // The file may be the user's own, which tells nothing of earlier launches.
        if !settings.contains_key(FIRST_RANKS_KEY) || !log.is_ok_and(|log| log.len() > 0) {
            return None;
        }
        let get = |key| settings.get(key).cloned();
        Some(Self {
            eval_file: get("eval_file").and_then(|list| list.try_into().ok()).unwrap_or_default(),
            order: get("eval_order").map(|it| it.try_into()).transpose().ok()?,
        })
    }
}

/// What only the user's own files tell, and not the shards that are made of them.
pub struct Files {
    are_shards: bool,
    share_text_with_training: bool,
}

impl Files {
    pub fn of(inputs: &Inputs, held_out: Option<&Inputs>) -> Self {
        let texts = |inputs: &Inputs| -> HashSet<PathBuf> {
            let (Inputs::Text(paths) | Inputs::Lmdb(paths)) = inputs else { return HashSet::new() };
            paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
        };
        Self {
            are_shards: matches!(held_out.unwrap_or(inputs), Inputs::Shards(_)),
            share_text_with_training: held_out
                .is_some_and(|held_out| !texts(held_out).is_disjoint(&texts(inputs))),
        }
    }
}

/// `data` is that of the recipe. What a later launch could not work out again goes into `flags`.
pub fn settle(
    flags: &mut LaunchFlags,
    files: &Files,
    data: &Dataset,
    held_out: Option<&Dataset>,
    earlier: Option<&Earlier>,
) -> Result<Option<Evaluation>> {
    let eval_file = saved::anchored(&flags.eval_file)?;
    let precedent = earlier.and_then(|earlier| earlier.evaluation.as_ref()).filter(|precedent| {
        flags.eval_order == EvalOrder::Auto && flags.trains() && precedent.eval_file == eval_file
    });
    let dataset = held_out.unwrap_or(data);
    let evaluated = dataset.spec();
    let steps = match flags.max_eval_steps {
        EvalSteps::All => None,
        EvalSteps::Batches(batches) => Some(batches),
    };
    // The first records may all be of one file, and such a score is not worth continuing.
    let asked = steps.map(|steps| steps.saturating_mul(flags.eval_batch_size.into()));
    let reads_all = asked.is_none_or(|asked| asked >= evaluated.records());
    let unnamed = reads_all.then_some(EvalOrder::Sequential);
    flags.eval_order = precedent.and_then(|it| it.order.or(unnamed)).unwrap_or(flags.eval_order);
    if flags.eval_order == EvalOrder::Auto && !flags.is_googles_dialect {
        flags.eval_order = EvalOrder::Sample;
    }
    if !flags.evaluates() {
        return Ok(None);
    }

    let is_googles_file =
        files.are_shards && evaluated.shards.len() == 1 && dataset.token_format().is_none();
    let order = match flags.eval_order {
        EvalOrder::Sequential => Order::Sequential,
        EvalOrder::Auto if is_googles_file => Order::Sequential,
        EvalOrder::Auto | EvalOrder::Sample => Order::Sample,
    };

    let has_training_data = match earlier {
        _ if files.share_text_with_training => Some(true),
        _ if flags.trains() => Some(share_a_shard(&evaluated, &data.spec())),
        Some(earlier) if share_a_shard(&evaluated, &earlier.data) => Some(true),
        // The model may have been trained on anything, and text makes other shards each time.
        _ => None,
    };
    Ok(Some(Evaluation {
        batch: flags.eval_batch_size,
        steps,
        order,
        held_out: held_out.map(|_| evaluated),
        has_training_data,
        interval: flags.eval_every_steps,
    }))
}

fn share_a_shard(first: &DataSpec, second: &DataSpec) -> bool {
    let fingerprints = |data: &DataSpec| -> HashSet<u64> {
        let filled = data.shards.iter().filter(|shard| shard.records > 0);
        filled.map(|shard| shard.fingerprint).collect()
    };
    !fingerprints(first).is_disjoint(&fingerprints(second))
}
