//! Puts the job together from its settings, data, model and ranks.

use anyhow::{Context, Result};
use coord_cluster::workers::Source;
use coord_config::{LaunchCommand, Notices, Ranks, Resolved, Scale, Settings, log_ignored};
use coord_coordinator::{Cluster, Launch, TensorBoard, Tolerance};
use coord_data::{Corpus, Data, Division, Inputs, OwnShards, Preprocessing};
use coord_folder::{JobFolder, Retention};
use coord_import::Pretrained;
use coord_job::{Job, ModelSpec, Recipe, Schedule, counted};
use coord_model::{Assembly, Catalogue, positions};
use coord_records::Dataset;
use coord_store::Url;

use crate::earlier::Earlier;
use crate::evaluation::Evaluated;
use crate::export::Exported;
use crate::memory::RankMemory;
use crate::model::{ModelSource, dimension};
use crate::tokenizer;

/// Stands for a preset's vocabulary until the data is read.
const SMALLEST_VOCABULARY: usize = 256;

/// All that a job is made of, once the workers have answered, and before any data is read.
pub struct Assembler {
    settings: Settings,
    model: ModelSource,
    ranks: Ranks,
    memory: Option<RankMemory>,
    earlier: Option<Earlier>,
    own_shards: OwnShards,
}

/// What is decided without reading the data.
pub struct Decisions {
    pub files: Division,
    pub scale: Scale,
    evaluates: bool,
}

pub struct Assembled {
    pub launch: Launch,
    /// The texts of `coord.toml` and `input-files.json`, which a launch that trains saves.
    pub settings: String,
    pub listing: Option<String>,
}

impl Assembler {
    pub fn new(
        command: &LaunchCommand,
        model: ModelSource,
        source: &Source,
        cluster: &Cluster,
        folder: &JobFolder,
    ) -> Result<Self> {
        let members = cluster.members();
        let ranks = Ranks {
            count: members.len(),
            device: members[0].device(),
            gpus: members.iter().filter_map(|member| member.gpu().cloned()).collect(),
            are_all_there: cluster.is_whole(),
        };
        let earlier = Earlier::read(folder)?;
        let stored = earlier.as_ref().map(|earlier| &earlier.settings);
        let settings = command.translate_for(model.summary()?, stored)?;
        let memory = RankMemory::of(&ranks, matches!(source, Source::Local));
        Ok(Self { settings, model, ranks, memory, earlier, own_shards: OwnShards::of(folder)? })
    }

    /// Runs `work` off this thread, which keeps answering the workers' pings.
    pub async fn run<T: Send + 'static>(
        self,
        corpus: Corpus,
        work: fn(&Self, Decisions) -> Result<T>,
    ) -> Result<T> {
        let work = move || {
            let result = self.decide(corpus).and_then(|decisions| work(&self, decisions));
            result.map_err(|error| self.own_shards.without_scratch(error))
        };
        tokio::task::spawn_blocking(work).await?
    }

    fn decide(&self, corpus: Corpus) -> Result<Decisions> {
        let Self { settings, earlier, .. } = self;
        let files = corpus.divide(settings, earlier.as_ref().map(|earlier| &earlier.files))?;
        let mut texts = files.held_out.iter().chain([&files.inputs]).collect::<Vec<_>>();
        texts.retain(|inputs| matches!(inputs, Inputs::Text(_)));
        if texts.is_empty() {
            settings.text.given().for_each(|flag| log_ignored(flag, "no raw text is read"));
        } else if earlier.is_none() {
            let paths = texts.into_iter().flat_map(Inputs::paths).cloned().collect();
            settings.text.texts(paths).check_flags()?;
        }
        let decisions = Notices::logged(|notices| {
            let evaluates = settings.evaluates(files.evaluates_split, notices);
            let stored = earlier.as_ref().map(|earlier| &earlier.settings);
            let scale = settings.scale(&self.ranks, stored, notices);
            scale.map(|scale| Decisions { scale, files, evaluates })
        })?;
        if self.model.summary()?.is_some() {
            let smallest = self.model.spec(Some(SMALLEST_VOCABULARY), None)?;
            self.check_memory(&self.model.registry.assemble(&smallest)?, &decisions.scale)?;
        }
        Ok(decisions)
    }

    fn check_memory(&self, task: &Assembly, scale: &Scale) -> Result<()> {
        let check = |memory: &RankMemory| {
            memory.check(&task.layout, self.settings.algorithm(), scale.precision)
        };
        self.memory.iter().try_for_each(check)
    }

    pub fn assemble(&self, Decisions { files, scale, evaluates }: Decisions) -> Result<Assembled> {
        let Self { settings, model, own_shards, .. } = self;
        let earlier = self.earlier.as_ref();
        // A job that has a checkpoint of its own goes on from that, whatever it started from.
        let needs_weights = earlier.is_none_or(|earlier| earlier.checkpoint.is_none());
        let mut initial_weights = vec![];
        if needs_weights {
            model.check_files()?;
            initial_weights = model.weight_files(&own_shards.folder.scratch())?;
        } else if model.weights.is_some() {
            tracing::warn!(
                "--init_checkpoint is not read, since the job has a checkpoint of its own. To start from it, choose another --output_dir"
            );
        }

        let how = self.preprocessing()?;
        let data = self.open_data(&files, &how)?;
        let vocab_size = data.tokenizer.loaded().map(|tokenizer| tokenizer.size());
        let spec = model.spec(vocab_size, data.dataset.token_format())?;
        let task = model.registry.assemble(&spec)?;
        self.check_memory(&task, &scale)?;
        if needs_weights {
            model.check_against_weights(&spec)?;
            model.check_importable(&initial_weights, &task)?;
        }
        check_fits(&data, &data.dataset, &task, &spec)?;
        let exported = data.tokenizer.exported();
        // Weights that exist have learned their positions from the id that they have.
        if let Some(exported) = exported.filter(|_| earlier.is_none() && model.weights.is_none()) {
            tokenizer::check_padding(exported, &spec, &model.registry)?;
        }
        let held_out = files.held_out.clone().map(|inputs| {
            let dataset = data.open_held_out(inputs, &how, own_shards)?;
            check_fits(&data, &dataset, &task, &spec).map(|()| dataset)
        });
        let held_out = held_out.transpose().context("the evaluation data")?;

        let evaluated =
            Evaluated { files: &files, data: &data.dataset, held_out: held_out.as_ref(), earlier };
        let resolved = Resolved {
            timeline: settings.timeline(&scale, data.dataset.spec().records())?,
            eval_order: evaluated.order(settings, &scale)?,
            do_eval: evaluates,
            scale,
        };
        if let Some(earlier) = earlier.filter(|_| settings.trains()) {
            earlier.settings.check_length(resolved.timeline.num_train_steps)?;
        }
        let evaluation = evaluates.then(|| evaluated.evaluation(settings, &resolved));
        let overrides = tokenizer::config_overrides(exported, &spec, &model.registry);
        let job = settings.job(&resolved, spec, data.dataset.spec(), evaluation, overrides);
        self.announce(&job, &resolved, task.parameter_count());

        let spec = &job.recipe.model;
        let companions = exported.map(|it| tokenizer::files(it, model, spec, &data.dataset));
        let mut companions = companions.transpose()?.unwrap_or_default();
        let resumed = earlier.filter(|earlier| earlier.checkpoint.is_some());
        let exported =
            Exported { source: model, spec, assembly: &task, tokenizer: exported, resumed };
        companions.extend(exported.generation_file());
        let export = exported.export(settings.export);
        let Settings { watching, faults, .. } = settings;
        let logdir = watching.tensorboard_logdir.as_deref().filter(|_| !settings.placement.dry_run);
        let launch = Launch {
            optimizer_bytes: coord_optim::stored_bytes(
                job.recipe.optimizer.algorithm,
                &task.layout,
            ),
            job,
            initial_weights,
            companions,
            export,
            dataset: held_out.into_iter().try_fold(data.dataset, Dataset::chain)?,
            tensorboard: logdir.map(TensorBoard::create).transpose()?,
            log_interval: watching.log_interval,
            tolerance: Tolerance { min_ranks: faults.min_ranks, supervision: faults.supervision() },
            retention: Retention::new(
                Some(faults.keep_checkpoint_max as usize).filter(|&count| count > 0),
                Url::parse(&settings.output_dir)?.map(|url| url.to_string()),
            ),
            parameters: task.parameter_count(),
        };
        let weights_are_local =
            settings.init_checkpoint.as_deref().is_some_and(Pretrained::is_local);
        let listing = files.listing()?;
        Ok(Assembled { launch, settings: settings.to_toml(&resolved, weights_are_local)?, listing })
    }

    fn preprocessing(&self) -> Result<Preprocessing<'_>> {
        let spec = self.model.spec(None, None)?;
        Ok(Preprocessing {
            settings: &self.settings,
            records: self.settings.records,
            weights: self.model.weights.as_ref(),
            vocab_size: dimension(&spec, "vocab_size")?,
            positions: positions(&spec)?,
            layout: self.model.text_layout()?,
            family: self.model.summary()?.map(|model| model.family),
            is_for_qwen2: Catalogue(&self.model.registry).is_built_in(&spec, "qwen2"),
        })
    }

    fn open_data(&self, files: &Division, how: &Preprocessing<'_>) -> Result<Data> {
        let own_shards =
            if files.inputs_are_held_out { &self.own_shards.held_out() } else { &self.own_shards };
        let data = Data::open(files.inputs.clone(), how, own_shards, &self.ranks)?;
        if let Some(earlier) = self.earlier.as_ref().filter(|_| self.settings.trains()) {
            earlier.files.check_shards(&data.dataset.paths(), &data.dataset.spec())?;
        }
        Ok(data)
    }

    fn announce(&self, job: &Job, resolved: &Resolved, parameters: u64) {
        if let Some(dialect) = self.settings.unnamed_dialect {
            tracing::info!("dialect: {dialect}, the default");
        }
        if job.train && self.model.summary().is_ok_and(|model| model.is_some()) {
            tracing::info!(
                "{} steps of {}, with {}",
                job.steps,
                counted(job.recipe.global_batch, "record"),
                self.settings.optimizer_flags(resolved)
            );
        }
        let Recipe { optimizer, data, .. } = &job.recipe;
        if job.train && optimizer.warmup_steps > job.steps {
            tracing::warn!(
                "the warm-up ({} steps) is longer than the run ({}), so the learning rate never reaches {}. Lower --num_warmup_steps",
                optimizer.warmup_steps,
                job.steps,
                optimizer.learning_rate
            );
        } else if let Schedule::Wsd { decay_steps, .. } = optimizer.schedule
            && job.train
            && decay_steps > job.steps - optimizer.warmup_steps
        {
            tracing::warn!(
                "the warm-up ({} steps) and the decay ({decay_steps}) overlap in a run of {}. Lower --num_decay_steps",
                optimizer.warmup_steps,
                job.steps
            );
        }
        tracing::info!(
            "{}{} {:.2}M parameters on {} records in {}, with {}, in {}",
            if self.settings.placement.dry_run { "it would be " } else { "" },
            if job.train { "training" } else { "evaluating, without --do_train," },
            parameters as f64 / 1e6,
            data.records(),
            counted(data.shards.len(), "shard"),
            self.ranks,
            job.precision,
        );
    }
}

/// `dataset` is the training data, or the held-out data.
fn check_fits(data: &Data, dataset: &Dataset, task: &Assembly, spec: &ModelSpec) -> Result<()> {
    for (shard, path) in dataset.paths().into_iter().enumerate() {
        task.check_data(dataset.shard_features(shard))
            .with_context(|| path.display().to_string())?;
    }
    data.check_vocabulary(dataset, dimension(spec, "vocab_size")?)
}
