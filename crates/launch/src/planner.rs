//! Makes the job of its opened data: sizes its run, and tells the user what that will be.

use anyhow::Result;
use coord_config::{Notices, Ranks, Resolved, Settings, Sizes};
use coord_data::{Data, Files, Tokenizer};
use coord_folder::JobFolder;
use coord_import::Pretrained;
use coord_job::{DataSpec, Job, ModelSpec, counted};
use coord_model::Assembly;
use coord_records::Dataset;

use crate::earlier::Earlier;
use crate::evaluation::{Evaluated, HeldOut};
use crate::model::ModelSource;
use crate::{mixture, tokenizer};

pub struct Planner<'a> {
    pub settings: &'a Settings,
    pub ranks: &'a Ranks,
    pub model: &'a ModelSource,
    pub earlier: Option<&'a Earlier>,
}

pub struct Planned {
    pub job: Job,
    /// The text of its `coord.toml`.
    pub settings: String,
    /// All its shards.
    pub dataset: Dataset,
    pub tokenizer: Tokenizer,
}

impl Planner<'_> {
    pub fn plan(
        &self,
        files: &Files,
        data: Data,
        held_out: Vec<HeldOut>,
        (spec, task): (ModelSpec, &Assembly),
    ) -> Result<Planned> {
        let Self { model, earlier, .. } = *self;
        let eval_fraction = files.eval_fraction();
        let sources = mixture::sources(self.settings, files, &data)?;
        let sizes = Sizes {
            model: model.summary()?,
            parameters: task.parameter_count(),
            width: task.width(),
            predicted_share: task.predicted_share(&data.sources[0].spec().features),
            sources: mixture::sizes(&sources, &data),
        };
        let settings = &self.settings.sized(&sizes);
        // What there is to say of it was said before the data was read.
        let scale = settings.scale(self.ranks, &mut Notices::default())?;
        let has_split = files.sources.iter().any(|source| source.files.evaluates_split);
        let evaluates =
            Notices::logged(|it| settings.evaluates(has_split || !held_out.is_empty(), it));
        let timeline = settings.timeline(&scale, &sizes, evaluates && !held_out.is_empty())?;
        let evaluated = Evaluated { settings, files, data: &data, held_out: &held_out, earlier };
        let eval_order = evaluated.order(&scale, &timeline)?;
        let resolved = Resolved { scale, timeline, do_eval: evaluates, eval_order, eval_fraction };

        // It follows what a job stores, so that a resumed job and a fork go on with the same scores.
        let is_googles = data.sources[0].token_format().is_none()
            && files.sources[0].flags.name.is_none()
            && eval_fraction == 0.0
            && !settings.keeps_best_checkpoint();
        let held_out_spec = joined(held_out.iter().map(|it| &it.dataset));
        let evaluation =
            evaluates.then(|| evaluated.evaluation(&resolved, held_out_spec, is_googles));
        let mixture = mixture::mixture(sources, resolved.scale.train_batch_size, earlier)?;
        let overrides =
            tokenizer::config_overrides(data.tokenizer.exported(), &spec, &model.registry);
        let training = Dataset::chain(data.sources)?;
        let job = Job {
            resumed_rate: earlier.and_then(Earlier::resumed_rate),
            ..settings.job(&resolved, spec, (training.spec(), mixture), evaluation, overrides)
        };
        if let Some(checkpoint) = earlier.and_then(Earlier::fork_from) {
            JobFolder::check_fork(checkpoint, &job.recipe)?;
        }
        self.announce(&job, &resolved, &sizes, settings);

        let weights_are_local =
            settings.init_checkpoint.as_deref().is_some_and(Pretrained::is_local);
        let held_out = held_out.into_iter().map(|it| it.dataset);
        Ok(Planned {
            job,
            settings: settings.to_toml(&resolved, weights_are_local)?,
            dataset: Dataset::chain([training].into_iter().chain(held_out))?,
            tokenizer: data.tokenizer,
        })
    }

    fn announce(&self, job: &Job, resolved: &Resolved, sizes: &Sizes, settings: &Settings) {
        if let Some(dialect) = settings.unnamed_dialect {
            tracing::info!("dialect: {dialect}, the default");
        }
        if let Some(checkpoint) = self.earlier.and_then(Earlier::fork_from) {
            tracing::info!(
                "forking from {}, whose steps and tokens count below",
                checkpoint.display()
            );
        }
        if job.train {
            Notices::logged(|notices| settings.summarise(job, resolved, sizes, notices));
        }
        let batch = job.recipe.global_batch;
        if job.train && (batch as usize) < self.ranks.count {
            tracing::warn!(
                "a batch of {batch} records suits so short a run, so only {batch} of the {} train, and the rest are spares. To use all, start a job with --train_batch_size {}",
                self.ranks,
                self.ranks.count
            );
        }
        let data = &job.recipe.data;
        tracing::info!(
            "{}{} {:.2}M parameters on {} in {}, with {}, in {}",
            if settings.placement.dry_run { "it would be " } else { "" },
            if job.train { "training" } else { "only evaluating" },
            sizes.parameters as f64 / 1e6,
            counted(data.records(), "record"),
            counted(data.shards.len(), "shard"),
            self.ranks,
            job.precision,
        );
    }
}

/// All their shards, and the ranges of their features. `None` if there are none.
fn joined<'a>(datasets: impl Iterator<Item = &'a Dataset>) -> Option<DataSpec> {
    datasets.map(Dataset::spec).reduce(|mut all, next| {
        all.widen_features(&next);
        all.shards.extend(next.shards);
        all
    })
}
