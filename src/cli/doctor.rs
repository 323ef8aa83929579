//! `coord doctor`: examines this machine, or every host in a hosts file.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coord_config::flags::{Device, WorkerFlags};
use coord_coordinator::Examination;
use coord_coordinator::folder::JobFolder;
use coord_doctor::gather::{self, Processes};
use coord_doctor::{HostReport, Report};
use coord_job::OrRefuse;
use coord_os::signals::{SignalKind, signal};
use coord_os::temporary::Folder;

use crate::workers::{Source, Wanted, Workers};

const LONGEST: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Flags {
    /// A hosts file, whose workers are examined instead of this machine
    #[arg(long, value_name = "FILE")]
    nodes: Option<PathBuf>,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// How long a driver, a program or a host may take to answer [default: 1.5s]
    #[arg(long, value_name = "TIME", value_parser = patience)]
    timeout: Option<Duration>,
    /// How long to time the all-reduce between the hosts; 0 leaves it out [default: 0.2s]
    #[arg(long, value_name = "TIME", value_parser = short_time)]
    all_reduce_time: Option<Duration>,
    #[command(flatten)]
    workers: WorkerFlags,
}

fn short_time(text: &str) -> Result<Duration, &'static str> {
    let time = coord_config::values::time(text).ok().filter(|&time| time <= LONGEST);
    time.ok_or("expected a time such as 30s or 500ms, of 10 minutes at most")
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    Some(short_time(text)?).filter(|time| time.as_millis() > 0).ok_or("nothing answers in no time")
}

pub fn run(flags: Flags) -> Result<()> {
    let usual = Examination::default();
    let examination = Examination {
        patience: flags.timeout.unwrap_or(usual.patience),
        all_reduce_time: flags.all_reduce_time.unwrap_or(usual.all_reduce_time),
    };
    let source = Source::of(&flags.workers, flags.nodes.as_deref(), None).or_refuse()?;
    crate::runtime::block_on(unless_interrupted(async {
        let report = match source {
            Source::Local => this_machine(examination.patience).await,
            source => cluster(source, flags.keys, examination).await.or_refuse()?,
        };
        print(&report, flags.json)
    }))
}

/// The probes are out of the terminal's reach, and are killed only when `work` is dropped.
async fn unless_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::select! {
        result = work => return result,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        _ = hangup.recv() => {}
    }
    bail!("interrupted before the report was ready")
}

/// Workers that a launch would start for itself are started for as long as this takes.
async fn cluster(
    source: Source,
    keys: Option<PathBuf>,
    examination: Examination,
) -> Result<Report> {
    let keys = keys.map_or_else(coord_transport::ensure_default_keys, Ok)?;
    // Slurm's nodes share the current folder as a rule, and each has a /tmp that we cannot clear.
    let folder = match source {
        Source::Slurm { .. } => Folder::within(Path::new(".")).or_else(|_| Folder::new())?,
        _ => Folder::new()?,
    };
    let job = JobFolder::claim(folder.path())?;
    let wanted = Wanted {
        keys: &keys,
        device: Device::Auto,
        local_ranks: None,
        cpu_slots: 1,
        folder: job.location(),
    };
    let workers = Workers::start(source, wanted).await?;
    let hosts = workers.hosts.clone();
    workers.attend(coord_coordinator::examine(&hosts, &keys, examination)).await
}

async fn this_machine(patience: Duration) -> Report {
    let prober = Processes::new(coord_worker::own_program, patience);
    let facts = gather::facts(&prober, Path::new(".")).await;
    let name = Some(facts.system.machine.clone()).filter(|name| !name.is_empty());
    let host = HostReport::new(name.unwrap_or_else(|| "localhost".into()));
    Report::new(vec![HostReport { facts: Some(facts), ..host }], None, vec![])
}

/// Fails if the report has a problem.
pub fn print(report: &Report, json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(report)? + "\n" } else { report.to_string() };
    coord_telemetry::output::Stdout.write_all(text.as_bytes())?;
    ensure!(report.problems() == 0, "fix the problems before a launch");
    Ok(())
}
