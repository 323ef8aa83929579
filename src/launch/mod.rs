//! `coord launch`: turns flags into a typed job, refuses what cannot work, and hands over to the
//! coordinator. The cheap checks come first, so that no mistake waits for a corpus to be read.

mod assembly;
mod corpus;
mod data;
mod dry_run;
mod evaluation;
mod inputs;
mod job_files;
mod lmdb;
mod model;
mod outage;
mod output;
mod own_shards;
mod raw_text;
mod request;
mod saved;
mod settle;
mod tokenizer;

use anyhow::Result;
use coord_coordinator::folder::JobFolder;
use coord_coordinator::placement::Wishes;
use coord_coordinator::{Cluster, Interruptions, Launch, Site};
use coord_job::{DeviceKind, Gpu, OrRefuse, counted};
use coord_model::Registry;

use crate::cli::launch_flags::{Device, LaunchFlags};
use crate::workers::{Wanted, Workers};
pub use data::check_shard_count;
use dry_run::Outline;
pub use model::{DEFAULT_VOCAB_SIZE, default_length, read_config};
use outage::Outages;
use output::Output;
use own_shards::Places;
use request::Request;
use saved::{Earlier, Saved};
pub use tokenizer::find_tokenizer;

pub fn run(flags: LaunchFlags, registry: &Registry) -> Result<()> {
    let mut output = Output::named(&flags).or_refuse()?;
    let outages = Outages::of(&flags);
    let request = outages.refuse_the_rest(Request::new(flags, registry))?;
    request.keep_private_as_inputs();
    let mut folder = outages.refuse_the_rest(output.claim(request.flags.dry_run))?;
    let launched = (request.flags.page.serve(&mut folder))
        .and_then(|()| run_in(&folder, request, registry, &mut output));
    output.end(launched)
}

fn run_in(
    folder: &JobFolder,
    request: Request,
    registry: &Registry,
    output: &mut Output,
) -> Result<()> {
    crate::runtime::block_on(async {
        let mut interruptions = Interruptions::listen(folder)?;
        let wanted = Wanted {
            keys: &request.keys_folder,
            device: request.flags.device,
            local_ranks: request.flags.ranks,
            cpu_slots: request.flags.ranks.unwrap_or(1),
            folder: folder.location(),
        };
        let outages = Outages::of(&request.flags);
        let workers = tokio::select! {
            workers = Workers::start(request.source.clone(), wanted) => {
                outages.refuse_the_rest(outages.of_workers(workers))?
            }
            () = interruptions.stop() => return stop_early(folder),
        };
        let site = request.site(&workers);
        workers.attend(train(request, site, folder, registry, interruptions, output)).await
    })
}

fn stop_early(folder: &JobFolder) -> Result<()> {
    tracing::info!("stopped before training began");
    folder.note_early_stop()
}

async fn train(
    request: Request,
    site: Site,
    folder: &JobFolder,
    registry: &Registry,
    mut interruptions: Interruptions,
    output: &mut Output,
) -> Result<()> {
    if request.flags.dry_run {
        return tokio::select! {
            outline = rehearse(request, site, folder, registry) => {
                outline.or_refuse().map(coord_telemetry::output::print)
            }
            () = interruptions.stop() => Ok(()),
        };
    }
    let outages = Outages::of(&request.flags);
    let (launch, cluster) = tokio::select! {
        prepared = prepare(request, site, folder, registry, output) => {
            outages.refuse_the_rest(prepared)?
        }
        () = interruptions.stop() => return stop_early(folder),
    };
    output.model = coord_coordinator::run(launch, cluster, folder, interruptions).await?;
    Ok(())
}

async fn prepare(
    request: Request,
    site: Site,
    folder: &JobFolder,
    registry: &Registry,
    output: &mut Output,
) -> Result<(Launch, Cluster)> {
    let lacks_nccl = cfg!(windows) && site.hosts_file.is_none();
    let cluster = Outages::of(&request.flags).of_workers(Cluster::attach(site, folder).await)?;
    if lacks_nccl && cluster.members().iter().filter_map(|member| member.gpu()).count() > 1 {
        coord_job::refuse!(
            "a job on several GPUs needs NCCL, which Windows lacks. Give --ranks 1, or use WSL2"
        );
    }
    let (launch, Saved { settings, inputs }) =
        translate(request, &cluster, folder, registry, Request::into_launch).await?;
    if launch.job.train {
        folder.save_settings(&launch.job, &settings)?;
        inputs.map(|listing| folder.save_inputs(listing)).transpose()?;
    }
    output.begin(&launch, registry).await?;
    Ok((launch, cluster))
}

async fn rehearse(
    request: Request,
    site: Site,
    folder: &JobFolder,
    registry: &Registry,
) -> Result<String> {
    let hosts = site.hosts.clone();
    let cluster = Cluster::attach(site, folder).await?;
    let outline = translate(request, &cluster, folder, registry, Request::into_outline).await?;
    if let Outline::Checked(job, _) = &outline {
        folder.check_job(job)?;
    }
    tracing::info!("this is a dry run, so nothing is started");
    outline.describe(&hosts, cluster.members())
}

/// Runs `translation` off this thread, which keeps answering the workers' pings.
async fn translate<T: Send + 'static>(
    request: Request,
    cluster: &Cluster,
    folder: &JobFolder,
    registry: &Registry,
    translation: fn(Request, &Ranks, Option<&Earlier>, &Places, &Registry) -> Result<T>,
) -> Result<T> {
    let members = cluster.members();
    let ranks = Ranks {
        count: members.len(),
        device: members[0].device(),
        gpus: members.iter().filter_map(|member| member.gpu().cloned()).collect(),
        are_all_there: cluster.is_whole(),
    };
    let (earlier, places, registry) =
        (Earlier::read(folder)?, Places::of(folder)?, registry.clone());
    let work = move || {
        translation(request, &ranks, earlier.as_ref(), &places, &registry)
            .map_err(|error| places.without_scratch(error))
    };
    tokio::task::spawn_blocking(work).await?
}

pub struct Ranks {
    pub count: usize,
    pub device: DeviceKind,
    pub gpus: Vec<Gpu>,
    /// False while a host that the job has lost is still away.
    pub are_all_there: bool,
}

impl std::fmt::Display for Ranks {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let noun = if self.device == DeviceKind::Cuda { "GPU" } else { "CPU rank" };
        formatter.write_str(&counted(self.count, noun))
    }
}

impl Request {
    fn site(&self, workers: &Workers) -> Site {
        let device = match self.flags.device {
            Device::Auto => None,
            Device::Cpu => Some(DeviceKind::Cpu),
            Device::Cuda => Some(DeviceKind::Cuda),
        };
        Site {
            hosts: workers.hosts.clone(),
            hosts_file: workers.hosts_file.clone(),
            keys_folder: self.keys_folder.clone(),
            wishes: Wishes { device, threads: self.flags.threads },
        }
    }
}
