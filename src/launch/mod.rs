//! `coord launch`: turns flags into a typed job, refuses what cannot work, and hands over to the
//! coordinator. The cheap checks come first, so that no mistake waits for a corpus to be read.

mod data;
pub mod local_worker;
mod model;
mod raw_text;
mod tokenizer;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_coordinator::folder::JobFolder;
use coord_coordinator::hosts::{self, Host};
use coord_coordinator::placement::Wishes;
use coord_coordinator::{Cluster, Interruptions, Launch};
use coord_job::{DeviceKind, Evaluation, Job, OptimizerSpec, OrRefuse, Recipe};
use coord_model::Registry;
use coord_transport::{Keys, Role};

use crate::cli::launch_flags::{Device, LaunchFlags, Precision};
use data::{Data, Inputs};
use local_worker::LocalWorker;
use model::ModelSource;

const DEFAULT_STEPS: u64 = 100_000;

/// What is known before any host is asked or any data read.
struct Request {
    flags: LaunchFlags,
    hosts: Option<Vec<Host>>,
    inputs: Inputs,
    model: ModelSource,
    keys_folder: PathBuf,
}

pub fn run(flags: LaunchFlags, registry: &Registry) -> Result<()> {
    let output_dir = flags.output_dir.clone();
    let output_dir = output_dir
        .context("--output_dir is missing. Name a folder for the job, there or in coord.toml")
        .or_refuse()?;
    let request = Request::new(flags).or_refuse()?;
    let folder = JobFolder::claim(&output_dir).or_refuse()?;
    crate::runtime::block_on(async {
        let interruptions = Interruptions::listen(&folder)?;
        if let Some(hosts) = request.hosts.clone() {
            return train(request, hosts, &folder, registry, interruptions).await;
        }
        let (flags, state_dir) = (&request.flags, folder.scratch().join("worker"));
        let worker =
            LocalWorker::start(flags.device, flags.ranks, &state_dir, &request.keys_folder)
                .await
                .or_refuse()?;
        let result =
            train(request, vec![worker.host.clone()], &folder, registry, interruptions).await;
        worker.dismiss().await;
        result
    })
}

async fn train(
    request: Request,
    hosts: Vec<Host>,
    folder: &JobFolder,
    registry: &Registry,
    mut interruptions: Interruptions,
) -> Result<()> {
    let (launch, cluster) = tokio::select! {
        prepared = prepare(request, hosts, folder, registry) => prepared.or_refuse()?,
        () = interruptions.stop() => {
            tracing::info!("stopped before training began");
            return folder.note_early_stop();
        }
    };
    if let Some(model) = coord_coordinator::run(launch, cluster, folder, interruptions).await? {
        tracing::info!("finished; the model's folder is:");
        writeln!(std::io::stdout(), "{}", model.display())?;
    }
    Ok(())
}

async fn prepare(
    request: Request,
    hosts: Vec<Host>,
    folder: &JobFolder,
    registry: &Registry,
) -> Result<(Launch, Cluster)> {
    let cluster = request.attach(hosts, folder.path()).await?;
    let ranks = Ranks { count: cluster.members().len(), device: cluster.members()[0].device() };
    request.check_ranks(ranks)?;
    let (places, registry) = (raw_text::Places::of(folder)?, registry.clone());
    // Off this thread, which keeps answering the workers' pings.
    let launch =
        tokio::task::spawn_blocking(move || request.into_launch(ranks, &places, &registry));
    Ok((launch.await??, cluster))
}

#[derive(Clone, Copy)]
struct Ranks {
    count: usize,
    device: DeviceKind,
}

impl std::fmt::Display for Ranks {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let noun = if self.device == DeviceKind::Cuda { "GPU" } else { "CPU rank" };
        formatter.write_str(&counted(self.count, noun))
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Request {
    fn new(flags: LaunchFlags) -> Result<Self> {
        ensure!(
            matches!(flags.precision, Precision::Auto | Precision::F32),
            "--precision: this release computes in f32 only. Use --precision f32"
        );
        ensure!(
            trains(&flags) || flags.do_eval,
            "At least one of --do_train and --do_eval must be True"
        );
        Ok(Self {
            hosts: flags.nodes.as_deref().map(hosts::read).transpose()?,
            inputs: Inputs::find(&flags)?,
            model: ModelSource::find(&flags)?,
            keys_folder: flags
                .keys
                .clone()
                .map_or_else(coord_transport::ensure_default_keys, Ok)?,
            flags,
        })
    }

    async fn attach(&self, hosts: Vec<Host>, output_dir: &Path) -> Result<Cluster> {
        let keys = Keys::load(&self.keys_folder, Role::Coordinator)?;
        let device = match self.flags.device {
            Device::Auto => None,
            Device::Cpu => Some(DeviceKind::Cpu),
            Device::Cuda => Some(DeviceKind::Cuda),
        };
        let owner = format!("the job in {}", std::path::absolute(output_dir)?.display());
        Cluster::attach(hosts, &keys, Wishes { device, threads: self.flags.threads }, &owner).await
    }

    fn check_ranks(&self, ranks: Ranks) -> Result<()> {
        let LaunchFlags { train_batch_size, min_ranks, .. } = self.flags;
        ensure!(
            ranks.count >= min_ranks as usize,
            "--min_ranks is {min_ranks}, but the job has {ranks}. Add hosts, or lower it"
        );
        ensure!(
            !trains(&self.flags) || train_batch_size as usize >= ranks.count,
            "--train_batch_size {train_batch_size} is the batch of all ranks together, too small for {ranks}. Raise it to {} or more",
            ranks.count
        );
        Ok(())
    }

    fn into_launch(
        self,
        ranks: Ranks,
        places: &raw_text::Places,
        registry: &Registry,
    ) -> Result<Launch> {
        let Self { flags, inputs, model, .. } = self;
        let data = Data::open(inputs, &flags, &model, places, ranks)?;
        let spec = model.spec(data.vocabulary_size())?;
        model.check_against_weights(&spec)?;
        let task = registry.task(&spec)?;
        data.check_fits(&*task, &spec)?;

        let (train, steps) = (trains(&flags), flags.num_train_steps.unwrap_or(DEFAULT_STEPS));
        if train && flags.num_warmup_steps > steps {
            tracing::warn!(
                "the warm-up ({} steps) is longer than the run ({steps}), so the learning rate never reaches {}. Lower --num_warmup_steps",
                flags.num_warmup_steps,
                flags.learning_rate
            );
        }
        let recipe = Recipe {
            data: data.dataset.spec(),
            seed: flags.seed,
            global_batch: flags.train_batch_size,
            optimizer: OptimizerSpec::google(flags.learning_rate, flags.num_warmup_steps),
            model: spec,
        };
        tracing::info!(
            "{} {:.2}M parameters on {} records in {}, with {ranks}",
            if train { "training" } else { "evaluating, without --do_train," },
            task.parameter_count() as f64 / 1e6,
            recipe.data.records(),
            counted(recipe.data.shards.len(), "shard"),
        );
        let companions =
            data.tokenizer.files(model::dimension(&recipe.model, "max_position_embeddings")?);
        let job = Job {
            recipe,
            steps,
            train,
            checkpoint_interval: flags.save_checkpoints_steps,
            micro_batch: flags.micro_batch_size,
            evaluation: flags
                .do_eval
                .then(|| Evaluation::new(flags.eval_batch_size, flags.max_eval_steps)),
            precision: Default::default(),
            loss_scaling: Default::default(),
        };
        Ok(Launch { job, dataset: data.dataset, initial_weights: model.weight_files(), companions })
    }
}

/// As in Google's script, `--do_eval` alone only evaluates; but a step count asks for training.
fn trains(flags: &LaunchFlags) -> bool {
    flags.do_train.unwrap_or(!flags.do_eval || flags.num_train_steps.is_some())
}
