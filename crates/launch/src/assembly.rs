//! Puts the job together from its settings, data, model and ranks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_config::{LaunchCommand, Notices, Ranks, Scale, Settings};
use coord_coordinator::{Cluster, Launch, TensorBoard, Tolerance};
use coord_data::{Corpus, Data, Files, JobFiles, Opener, OwnShards, Preprocessing};
use coord_folder::{JobFolder, Retention};
use coord_job::ModelSpec;
use coord_model::{Assembly, Catalogue, positions, token_format};
use coord_records::Dataset;
use coord_store::Url;

use crate::earlier::Earlier;
use crate::evaluation::HeldOut;
use crate::export::Exported;
use crate::memory::Memory;
use crate::model::{ModelSource, dimension};
use crate::planner::{Planned, Planner};
use crate::{fork, mixture, tokenizer};

/// Stands for a preset's vocabulary until the data is read.
const SMALLEST_VOCABULARY: usize = 256;

/// All that a job is made of, once the workers have answered, and before any data is read.
pub struct Assembler {
    settings: Settings,
    model: ModelSource,
    ranks: Ranks,
    memory: Memory,
    earlier: Option<Earlier>,
    own_shards: OwnShards,
}

/// What is decided without reading the data.
pub struct Decisions {
    pub files: Files,
    /// Its batch and rate may still be derived from the data.
    pub scale: Scale,
}

pub struct Assembled {
    pub launch: Launch,
    /// The texts of `coord.toml` and `input-files.json`, which a launch that trains saves.
    pub settings: String,
    pub listing: Option<String>,
    /// For the first launch of a fork.
    pub fork_from: Option<PathBuf>,
}

impl Assembler {
    /// `first` are the settings that `command` gave before the model was known.
    pub fn new(
        command: &LaunchCommand,
        first: &Settings,
        model: ModelSource,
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
        if let Some(gpu) = ranks.gpus.iter().find(|gpu| gpu.wgpu.is_some_and(|it| it.is_software)) {
            tracing::warn!(
                "wgpu finds no GPU and takes a software adapter, {}. --device cpu is much faster",
                gpu.name
            );
        }
        let earlier = fork::earlier(&first.fork, folder)?;
        let stored = earlier.as_ref().map(|earlier| &earlier.settings);
        let settings = command.translate_for(model.summary()?, stored)?;
        earlier.iter().try_for_each(|earlier| mixture::check_sources(&settings, earlier))?;
        let memory = Memory::of(&ranks, cluster, settings.step.sharding);
        let own_shards = OwnShards::of(folder, earlier.as_ref().and_then(Earlier::fork_from))?;
        Ok(Self { settings, model, ranks, memory, earlier, own_shards })
    }

    /// `None` if it follows from the data.
    pub fn global_batch(&self, scale: &Scale) -> Option<u32> {
        Some(scale.train_batch_size).filter(|_| !self.settings.derives_batch())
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
        let files = corpus.divide(settings, self.earlier_files())?;
        files.check_text_flags(settings, earlier.is_none())?;
        let scale = Notices::logged(|notices| settings.scale(&self.ranks, notices))?;
        if self.model.summary()?.family.is_some() {
            let smallest = self.model.spec(Some(SMALLEST_VOCABULARY), None)?;
            self.check_memory(&self.model.registry.assemble(&smallest)?, &scale)?;
        }
        Ok(Decisions { files, scale })
    }

    fn earlier_files(&self) -> &[JobFiles] {
        self.earlier.as_ref().map(|earlier| &earlier.files[..]).unwrap_or_default()
    }

    fn check_memory(&self, task: &Assembly, scale: &Scale) -> Result<()> {
        self.memory.check(&task.layout, self.settings.algorithm(), scale.precision)
    }

    pub fn assemble(&self, Decisions { files, scale }: Decisions) -> Result<Assembled> {
        let Self { model, earlier, .. } = self;
        // A job that has a checkpoint of its own goes on from that, whatever it started from.
        let resumed = earlier.as_ref().filter(|earlier| earlier.checkpoint.is_some());
        let initial_weights = self.initial_weights(resumed)?;
        let opener = self.opener()?;
        let data = opener.open(&files)?;
        let vocab_size = data.tokenizer.loaded().map(|tokenizer| tokenizer.size());
        let spec = model.spec(vocab_size, data.sources[0].token_format())?;
        let task = model.registry.assemble(&spec)?;
        self.check_memory(&task, &scale)?;
        if resumed.is_none() {
            model.check_against_weights(&spec)?;
            model.check_importable(&initial_weights, &task)?;
        }
        data.sources.iter().try_for_each(|dataset| check_fits(&data, dataset, &task, &spec))?;
        // Weights that exist have learned their positions from the id that they have.
        let is_untrained = earlier.is_none() && model.weights.is_none();
        if let Some(exported) = data.tokenizer.exported().filter(|_| is_untrained) {
            tokenizer::check_padding(exported, &spec, &model.registry)?;
        }
        let held_out = HeldOut::open_all(&opener, &files, &data)?;
        for HeldOut { dataset, .. } in &held_out {
            check_fits(&data, dataset, &task, &spec).context("the evaluation data")?;
        }

        let planner = Planner {
            settings: &self.settings,
            ranks: &self.ranks,
            model,
            earlier: earlier.as_ref(),
        };
        let Planned { mut job, settings, dataset, tokenizer } =
            planner.plan(&files, data, held_out, (spec, &task))?;
        let choice = self.memory.choose(&task, &job)?;
        job.zero_stage = choice.stage;
        if job.train && !choice.stage.is_unsharded() {
            tracing::info!("{choice}");
        }
        let fork_from = earlier.as_ref().and_then(Earlier::fork_from).map(Path::to_owned);
        let spec = &job.recipe.model;
        let exported = tokenizer.exported();
        let companions = exported.map(|it| tokenizer::files(it, model, spec, &job.recipe.data));
        let mut companions = companions.transpose()?.unwrap_or_default();
        let exported =
            Exported { source: model, spec, assembly: &task, tokenizer: exported, resumed };
        companions.extend(exported.generation_file());
        let export = exported.export(self.settings.export);
        let Settings { watching, faults, placement, output_dir, .. } = &self.settings;
        let logdir = watching.tensorboard_logdir.as_deref().filter(|_| !placement.dry_run);
        let launch = Launch {
            optimizer_bytes: coord_optim::stored_bytes(
                job.recipe.optimizer.algorithm,
                &task.layout,
            ),
            job,
            sharding: choice.sharding(),
            initial_weights,
            companions,
            export,
            dataset,
            tensorboard: logdir.map(TensorBoard::create).transpose()?,
            log_interval: watching.log_interval,
            tolerance: Tolerance { min_ranks: faults.min_ranks, supervision: faults.supervision() },
            retention: Retention::new(
                Some(faults.keep_checkpoint_max as usize).filter(|&count| count > 0),
                Url::parse(output_dir)?.map(|url| url.to_string()),
            ),
            parameters: task.parameter_count(),
        };
        Ok(Assembled { launch, settings, listing: files.listing()?, fork_from })
    }

    fn initial_weights(&self, resumed: Option<&Earlier>) -> Result<Vec<PathBuf>> {
        let Some(resumed) = resumed else {
            self.model.check_files()?;
            return self.model.weight_files(&self.own_shards.folder.scratch());
        };
        if self.model.weights.is_some() && resumed.settings.fork.is_none() {
            tracing::warn!(
                "--init_checkpoint is not read, since the job has a checkpoint of its own. To start from it, choose another --output_dir"
            );
        }
        Ok(vec![])
    }

    fn opener(&self) -> Result<Opener<'_>> {
        let spec = self.model.spec(None, None)?;
        let how = Preprocessing {
            settings: &self.settings,
            records: self.settings.records,
            weights: self.model.weights.as_ref(),
            vocab_size: dimension(&spec, "vocab_size")?,
            vocabulary_texts: &[],
            eval_fraction: 0.0,
            positions: positions(&spec)?,
            layout: self.model.text_layout()?,
            family: self.model.summary()?.family,
            is_for_qwen2: Catalogue(&self.model.registry).is_built_in(&spec, "qwen2"),
        };
        let forked = self.earlier.as_ref().filter(|earlier| earlier.settings.fork.is_some());
        let forked =
            forked.map(|it| token_format(&it.recipe.model).map(|format| (&it.recipe.data, format)));
        Ok(Opener {
            how,
            own_shards: &self.own_shards,
            ranks: &self.ranks,
            earlier: self.earlier_files(),
            forked: forked.transpose()?,
        })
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
