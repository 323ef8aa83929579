//! Which records a launch evaluates, and whether its model is trained on them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use coord_config::flags::EvalOrder;
use coord_config::{Resolved, Scale, Settings, Timeline, absolute_patterns};
use coord_data::{Data, Files, Inputs, Opener};
use coord_job::{
    DataSpec, EvalOrder as Order, EvalPart, Evaluation, ShardSummary, consecutive_ranges,
};
use coord_records::Dataset;

use crate::earlier::Earlier;

/// Held-out data, which is opened.
pub struct HeldOut {
    /// The place of its source, or `None` for the `--eval_file` of a mixture.
    source: Option<usize>,
    inputs: Inputs,
    pub dataset: Dataset,
}

impl HeldOut {
    /// A source's own `eval_file` or validation split comes before the share that was held out of it.
    pub fn open_all(opener: &Opener<'_>, files: &Files, data: &Data) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let evaluates = opener.how.settings.do_eval != Some(false);
        for (place, source) in files.sources.iter().enumerate() {
            let takes_share = evaluates && !source.files.inputs_are_held_out;
            let share = || data.held_out_of(place).filter(|_| takes_share);
            let inputs = source.files.held_out.clone().or_else(share);
            if takes_share && inputs.is_none() && source.eval_fraction > 0.0 {
                let name = source.flags.name.as_ref();
                tracing::warn!(
                    "{} has too few different documents to hold any out. Put blank lines between documents, or name other text to evaluate",
                    name.map_or("the text".into(), |it| format!("--source {it}"))
                );
            }
            if let Some(inputs) = inputs {
                let dataset = opener.open_held_out(data, inputs.clone(), Some(source))?;
                all.push(Self { source: Some(place), inputs, dataset });
            }
        }
        if let Some(inputs) = files.held_out.clone() {
            let dataset = opener.open_held_out(data, inputs.clone(), None)?;
            all.push(Self { source: None, inputs, dataset });
        }
        Ok(all)
    }
}

/// What a launch would evaluate.
pub struct Evaluated<'a> {
    pub settings: &'a Settings,
    pub files: &'a Files,
    pub data: &'a Data,
    pub held_out: &'a [HeldOut],
    pub earlier: Option<&'a Earlier>,
}

impl Evaluated<'_> {
    /// The value of `--eval_order` to store, which a later launch could not work out again.
    pub fn order(&self, scale: &Scale, timeline: &Timeline) -> Result<EvalOrder> {
        let eval_file = absolute_patterns(&self.settings.eval_file)?;
        let earlier = self.earlier.filter(|earlier| earlier.has_evaluated);
        let stored = earlier.and_then(|earlier| earlier.settings.evaluation());
        let stored = stored.filter(|stored| stored.eval_file == eval_file);
        // The first records may all be of one file, and such a score is not worth continuing.
        let records = self.first().1.spec().records();
        let reads_all = (timeline.eval_steps())
            .is_none_or(|steps| steps.saturating_mul(scale.eval_batch_size.into()) >= records);
        let unnamed = reads_all.then_some(EvalOrder::Sequential);
        Ok(self.settings.eval_order(stored.and_then(|stored| stored.order.or(unnamed))))
    }

    /// What a job with one input evaluates.
    fn first(&self) -> (&Inputs, &Dataset) {
        let own = (&self.files.sources[0].files.inputs, &self.data.sources[0]);
        self.held_out.first().map_or(own, |it| (&it.inputs, &it.dataset))
    }

    /// `held_out` has the shards of all the held-out data. With `is_googles`, the scores are only
    /// those of Google's script.
    pub fn evaluation(
        &self,
        resolved: &Resolved,
        held_out: Option<DataSpec>,
        is_googles: bool,
    ) -> Evaluation {
        let (inputs, dataset) = self.first();
        let is_googles_file =
            is_googles && matches!(inputs, Inputs::Shards(_)) && dataset.paths().len() == 1;
        let tokenizer = self.data.tokenizer.loaded().filter(|_| !is_googles);
        let mut evaluation = Evaluation {
            batch: resolved.scale.eval_batch_size,
            steps: resolved.timeline.eval_steps(),
            order: match resolved.eval_order {
                EvalOrder::Sequential => Order::Sequential,
                EvalOrder::Auto if is_googles_file => Order::Sequential,
                EvalOrder::Auto | EvalOrder::Sample => Order::Sample,
            },
            held_out,
            parts: self.parts(),
            interval: resolved.timeline.eval_every_steps,
            on_start: self.settings.evaluates_on_start(),
            keeps_best: false,
            token_bytes: tokenizer.map(|tokenizer| tokenizer.token_bytes()),
        };
        evaluation.keeps_best =
            self.settings.keeps_best_checkpoint() && evaluation.has_training_data() == Some(false);
        evaluation
    }

    /// A source that has no held-out data is scored on its training data.
    fn parts(&self) -> Vec<EvalPart> {
        let datasets = self.data.sources.iter().chain(self.held_out.iter().map(|it| &it.dataset));
        let ranges: Vec<_> =
            consecutive_ranges(datasets.map(|it| it.paths().len() as u32)).collect();
        let (of_sources, of_held_out) = ranges.split_at(self.data.sources.len());
        let held_out_of =
            |source| self.held_out.iter().zip(of_held_out).find(|(it, _)| it.source == source);
        let whole = held_out_of(None).map(|(it, shards)| EvalPart {
            source: None,
            shards: shards.clone(),
            weight: 1.0,
            has_training_data: self.has_training_data(Some(&it.inputs), &it.dataset),
        });
        let parts = self.files.sources.iter().enumerate().map(|(place, source)| {
            let (inputs, dataset, shards) = match held_out_of(Some(place)) {
                Some((it, shards)) => (Some(&it.inputs), &it.dataset, shards),
                None => (None, &self.data.sources[place], &of_sources[place]),
            };
            EvalPart {
                source: source.flags.name.clone(),
                shards: shards.clone(),
                weight: if whole.is_some() { 0.0 } else { source.flags.weight },
                has_training_data: self.has_training_data(inputs, dataset),
            }
        });
        parts.chain(whole.clone()).collect()
    }

    /// Whether the model is trained on any of `dataset`, which was made of the `held_out` inputs.
    fn has_training_data(&self, held_out: Option<&Inputs>, dataset: &Dataset) -> Option<bool> {
        let sources = self.files.sources.iter().zip(&self.data.sources);
        let mut trained = sources.filter(|(source, _)| source.flags.weight > 0.0);
        let shards = dataset.spec().shards;
        let own_shards = self.data.sources.iter().flat_map(|it| it.spec().shards);
        let is_the_stored_job =
            self.earlier.is_some_and(|it| own_shards.eq(it.recipe.data.shards.iter().copied()));
        match self.earlier {
            _ if held_out.is_some_and(|it| {
                trained.clone().any(|(own, _)| share_a_text(it, &own.files.inputs))
            }) =>
            {
                Some(true)
            }
            Some(earlier) if was_read_before_fork(earlier, held_out, &shards) => Some(true),
            _ if self.settings.trains() || is_the_stored_job => {
                Some(trained.any(|(_, it)| share_a_shard(&shards, &it.spec().shards)))
            }
            Some(earlier) if share_a_shard(&shards, &earlier.recipe.data.shards) => Some(true),
            // The model may have been trained on anything, and text makes other shards each time.
            _ => None,
        }
    }
}

fn was_read_before_fork(
    earlier: &Earlier,
    held_out: Option<&Inputs>,
    shards: &[ShardSummary],
) -> bool {
    earlier.settings.fork.as_ref().is_some_and(|fork| {
        let texts = held_out.into_iter().flat_map(Inputs::text_hashes);
        texts.chain(fingerprints(shards)).any(|it| fork.trained_on.contains(&it))
    })
}

/// Only the user's own files tell this, and not the shards that are made of them.
fn share_a_text(first: &Inputs, second: &Inputs) -> bool {
    let texts = |inputs: &Inputs| -> HashSet<PathBuf> {
        let (Inputs::Text(paths) | Inputs::Lmdb(paths)) = inputs else { return HashSet::new() };
        paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    };
    !texts(first).is_disjoint(&texts(second))
}

fn share_a_shard(first: &[ShardSummary], second: &[ShardSummary]) -> bool {
    !fingerprints(first).is_disjoint(&fingerprints(second))
}

fn fingerprints(shards: &[ShardSummary]) -> HashSet<u64> {
    shards.iter().filter(|shard| shard.records > 0).map(|shard| shard.fingerprint).collect()
}
