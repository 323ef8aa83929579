//! `coord launch`: makes a job of the settings, refuses what cannot work, and hands over to the
//! coordinator. The cheap checks come first, so that no mistake waits for a corpus to be read.
//!
//! `coord plan`, `eval`, `fill-mask` and `generate` are here too, since they find a model as a launch does.

mod assembly;
mod dry_run;
mod earlier;
mod estimate;
mod eval;
mod evaluation;
mod export;
mod fill_mask;
mod fork;
mod generate;
mod memory;
mod mixture;
mod model;
mod outage;
mod output;
mod plan;
mod planner;
mod saved_model;
mod tokenizer;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coord_cluster::pool::ClusterSpec;
use coord_cluster::workers::{Source, WorkerOptions, Workers};
use coord_config::{LaunchCommand, Notices, Part, Settings};
use coord_coordinator::{Cluster, Launch};
use coord_data::Corpus;
use coord_folder::{Interruptions, JobFolder};
use coord_job::{DeviceKind, OrRefuse};
use coord_model::{Catalogue, Registry};
use coord_store::Url;

use assembly::{Assembled, Assembler};
use dry_run::Outline;
pub use eval::eval;
pub use fill_mask::fill_mask;
pub use generate::{Sampling, generate};
use model::ModelSource;
use outage::Outages;
use output::Output;
pub use plan::plan;

pub fn launch(command: &LaunchCommand, registry: &Registry) -> Result<()> {
    let settings = settings(command, registry).or_refuse()?;
    let mut output = Output::at(&settings.output_dir).or_refuse()?;
    let outages = Outages::of(&settings);
    let request = outages.refuse_the_rest(Request::new(command, settings.clone(), registry))?;
    request.keep_private_as_inputs();
    let mut folder = outages.refuse_the_rest(output.claim(settings.placement.dry_run))?;
    let launched = coord_dashboard::serve(&mut folder, settings.watching.page.page_listen)
        .and_then(|()| coord_os::runtime::block_on(request.run(&folder, &mut output)));
    // A folder that stands for a bucket is about to go.
    folder.close_page();
    output.end(launched)
}

fn settings(command: &LaunchCommand, registry: &Registry) -> Result<Settings> {
    let is_registered = |part, name: &str| match part {
        Part::Task => Catalogue(registry).has_task(name),
        Part::Model => Catalogue(registry).has_model(name),
        Part::Loss => Catalogue(registry).has_loss(name),
    };
    let settings = Notices::logged(|notices| command.translate(&is_registered, notices))?;
    for (path, remedy) in &settings.inferred_files {
        ensure!(path.exists(), "{} does not exist. {remedy}", path.display());
    }
    fork::check(&settings).map(|()| settings)
}

/// What is known before any host is asked or any data read.
struct Request<'a> {
    command: &'a LaunchCommand,
    settings: Settings,
    source: Source,
    corpus: Corpus,
    model: ModelSource,
    keys_folder: PathBuf,
}

impl<'a> Request<'a> {
    fn new(command: &'a LaunchCommand, settings: Settings, registry: &Registry) -> Result<Self> {
        let Settings { model, init_checkpoint, placement, .. } = &settings;
        Ok(Self {
            source: Source::of(&placement.workers, placement.nodes.as_deref(), placement.ranks)?,
            corpus: Corpus::find(&settings)?,
            model: ModelSource::find(model, init_checkpoint.as_deref(), registry)?,
            keys_folder: placement
                .keys
                .clone()
                .map_or_else(coord_transport::ensure_default_keys, Ok)?,
            command,
            settings,
        })
    }

    /// Shards, the vocabulary and the weights all tell of the corpus.
    fn keep_private_as_inputs(&self) {
        let Settings { output_dir, init_checkpoint, vocab_file, fork, .. } = &self.settings;
        coord_os::privacy::inherit_from(&self.corpus.paths(), output_dir);
        // So do those of an earlier job. A name that is no path is the hub's.
        let given = [init_checkpoint, vocab_file, &fork.fork_from].into_iter().flatten();
        let given: Vec<_> = given.filter(|path| path.exists() || Url::is_one(path)).collect();
        coord_os::privacy::inherit_from(&given, output_dir);
    }

    /// Starts the workers, and keeps them for as long as the job takes.
    async fn run(self, folder: &JobFolder, output: &mut Output) -> Result<()> {
        let mut interruptions = Interruptions::listen(folder)?;
        let placement = &self.settings.placement;
        let earlier = earlier::Earlier::settings_of(folder).or_refuse()?;
        let stays_on_wgpu =
            placement.device.kind().is_none() && earlier.as_ref().is_some_and(|it| it.is_on_wgpu());
        if stays_on_wgpu {
            tracing::info!("this job has so far trained with --device wgpu, and goes on with it");
        }
        let options = WorkerOptions {
            keys: &self.keys_folder,
            device: if stays_on_wgpu { Some(DeviceKind::Wgpu) } else { placement.device.kind() },
            takes_adapters: earlier.is_none(),
            local_ranks: placement.ranks,
            cpu_slots: placement.ranks.unwrap_or(1),
            folder: folder.location(),
        };
        let outages = Outages::of(&self.settings);
        let workers = tokio::select! {
            workers = Workers::start(self.source.clone(), options) => {
                outages.refuse_the_rest(outages.of_workers(workers))?
            }
            () = interruptions.stop() => return stop_early(folder),
        };
        let mut spec = workers.cluster_spec(placement.threads);
        spec.request.avoids_adapters = earlier.is_some();
        workers.run_during(self.train(spec, folder, interruptions, output)).await
    }

    async fn train(
        self,
        spec: ClusterSpec,
        folder: &JobFolder,
        mut interruptions: Interruptions,
        output: &mut Output,
    ) -> Result<()> {
        let settings = self.settings.clone();
        let with_fork = |error| fork::suggest(error, &settings, folder);
        if settings.placement.dry_run {
            return tokio::select! {
                outline = self.dry_run(spec, folder) => {
                    outline.map_err(with_fork).or_refuse().map(coord_telemetry::output::print)
                }
                () = interruptions.stop() => Ok(()),
            };
        }
        let outages = Outages::of(&self.settings);
        let (launch, cluster) = tokio::select! {
            prepared = self.prepare(spec, folder, output) => outages.refuse_the_rest(prepared.map_err(with_fork))?,
            () = interruptions.stop() => return stop_early(folder),
        };
        output.model = coord_coordinator::run(launch, cluster, folder, interruptions).await?;
        Ok(())
    }

    async fn prepare(
        self,
        spec: ClusterSpec,
        folder: &JobFolder,
        output: &mut Output,
    ) -> Result<(Launch, Cluster)> {
        let cluster =
            Outages::of(&self.settings).of_workers(Cluster::attach(spec, folder).await)?;
        let (assembler, corpus) = self.assembler(&cluster, folder)?;
        let Assembled { launch, settings, listing, fork_from } =
            assembler.run(corpus, Assembler::assemble).await?;
        if let Some(checkpoint) = fork_from {
            fork::begin(checkpoint, &launch, folder).await?;
        }
        if launch.job.train {
            folder.save_settings(&launch.job, &settings)?;
            listing.map(|listing| folder.save_inputs(listing)).transpose()?;
        }
        output.begin(&launch).await?;
        Ok((launch, cluster))
    }

    fn assembler(self, cluster: &Cluster, folder: &JobFolder) -> Result<(Assembler, Corpus)> {
        let Self { command, settings, model, corpus, .. } = self;
        Ok((Assembler::new(command, &settings, model, cluster, folder)?, corpus))
    }

    async fn dry_run(self, spec: ClusterSpec, folder: &JobFolder) -> Result<String> {
        let hosts = spec.hosts.clone();
        let cluster = Cluster::attach(spec, folder).await?;
        let (assembler, corpus) = self.assembler(&cluster, folder)?;
        let outline = assembler.run(corpus, Outline::of).await?;
        if let Outline::Checked(job, _) = &outline {
            folder.check_job(job)?;
        }
        tracing::info!("this is a dry run, so nothing is started");
        outline.describe(&hosts, cluster.members())
    }
}

fn stop_early(folder: &JobFolder) -> Result<()> {
    tracing::info!("stopped before training began");
    folder.note_early_stop()
}
