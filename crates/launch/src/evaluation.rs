//! Which records a launch evaluates, and whether its model is trained on them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use coord_config::flags::EvalOrder;
use coord_config::{Resolved, Scale, Settings, absolute_patterns};
use coord_data::{Division, Inputs};
use coord_job::{DataSpec, EvalOrder as Order, Evaluation};
use coord_records::Dataset;

use crate::earlier::Earlier;

/// What a launch would evaluate.
pub struct Evaluated<'a> {
    pub files: &'a Division,
    /// That of the recipe.
    pub data: &'a Dataset,
    pub held_out: Option<&'a Dataset>,
    pub earlier: Option<&'a Earlier>,
}

impl Evaluated<'_> {
    /// The value of `--eval_order` to store, which a later launch could not work out again.
    pub fn order(&self, settings: &Settings, scale: &Scale) -> Result<EvalOrder> {
        let eval_file = absolute_patterns(&settings.eval_file)?;
        let earlier = self.earlier.filter(|earlier| earlier.has_evaluated);
        let stored = earlier.and_then(|earlier| earlier.settings.evaluation.as_ref());
        let stored = stored.filter(|stored| stored.eval_file == eval_file);
        // The first records may all be of one file, and such a score is not worth continuing.
        let records = self.held_out.unwrap_or(self.data).spec().records();
        let reads_all = (settings.eval_steps())
            .is_none_or(|steps| steps.saturating_mul(scale.eval_batch_size.into()) >= records);
        let unnamed = reads_all.then_some(EvalOrder::Sequential);
        Ok(settings.eval_order(stored.and_then(|stored| stored.order.or(unnamed))))
    }

    pub fn evaluation(&self, settings: &Settings, resolved: &Resolved) -> Evaluation {
        let dataset = self.held_out.unwrap_or(self.data);
        let evaluated = dataset.spec();
        let Division { inputs, held_out, .. } = self.files;
        let is_googles_file = matches!(held_out.as_ref().unwrap_or(inputs), Inputs::Shards(_))
            && evaluated.shards.len() == 1
            && dataset.token_format().is_none();
        let order = match resolved.eval_order {
            EvalOrder::Sequential => Order::Sequential,
            EvalOrder::Auto if is_googles_file => Order::Sequential,
            EvalOrder::Auto | EvalOrder::Sample => Order::Sample,
        };
        let has_training_data = match self.earlier {
            _ if held_out.as_ref().is_some_and(|it| share_a_text(it, inputs)) => Some(true),
            _ if settings.trains() => Some(share_a_shard(&evaluated, &self.data.spec())),
            Some(earlier) if share_a_shard(&evaluated, &earlier.data) => Some(true),
            // The model may have been trained on anything, and text makes other shards each time.
            _ => None,
        };
        Evaluation {
            batch: resolved.scale.eval_batch_size,
            steps: settings.eval_steps(),
            order,
            held_out: self.held_out.map(|_| evaluated),
            has_training_data,
            interval: resolved.timeline.eval_every_steps,
        }
    }
}

/// Only the user's own files tell this, and not the shards that are made of them.
fn share_a_text(first: &Inputs, second: &Inputs) -> bool {
    let texts = |inputs: &Inputs| -> HashSet<PathBuf> {
        let (Inputs::Text(paths) | Inputs::Lmdb(paths)) = inputs else { return HashSet::new() };
        paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    };
    !texts(first).is_disjoint(&texts(second))
}

fn share_a_shard(first: &DataSpec, second: &DataSpec) -> bool {
    let fingerprints = |data: &DataSpec| -> HashSet<u64> {
        let filled = data.shards.iter().filter(|shard| shard.records > 0);
        filled.map(|shard| shard.fingerprint).collect()
    };
    !fingerprints(first).is_disjoint(&fingerprints(second))
}
