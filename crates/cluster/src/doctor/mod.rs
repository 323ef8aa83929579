//! `coord doctor`: examines this machine, or every worker.

mod workers;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coord_doctor::gather::{self, Processes};
use coord_doctor::{HostReport, Report};
use coord_folder::JobFolder;
use coord_job::OrRefuse;
use coord_os::signals::{SignalKind, signal};
use coord_os::temporary::Folder;

use crate::workers::{Source, WorkerOptions, Workers};
pub use workers::{Examination, examine};

/// Prints the report, and fails if it has a problem.
pub fn run(
    source: Source,
    keys: Option<PathBuf>,
    examination: Examination,
    json: bool,
) -> Result<()> {
    coord_os::runtime::block_on(unless_interrupted(async {
        let report = match source {
            Source::Local => this_machine(examination.patience).await,
            source => cluster(source, keys, examination).await.or_refuse()?,
        };
        print(&report, json)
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
    let options = WorkerOptions {
        keys: &keys,
        device: None,
        takes_adapters: true,
        local_ranks: None,
        cpu_slots: 1,
        folder: job.location(),
    };
    let workers = Workers::start(source, options).await?;
    let hosts = workers.hosts.clone();
    workers.run_during(examine(&hosts, &keys, examination)).await
}

async fn this_machine(patience: Duration) -> Report {
    let prober = Processes::new(patience);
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
