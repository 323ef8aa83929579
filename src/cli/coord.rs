//! The command line of `coord`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use coord_config::LaunchCommand;
use coord_config::spelling::adapt;
use coord_coordinator::folder::status::{self, State, Status};
use coord_coordinator::mirror::folder_to_read;
use coord_job::OrRefuse;
use coord_model::Registry;
use coord_telemetry::output;

use super::gpu_check::CheckFlags;
use super::{config_file, exit, fill_mask, flags, internal, watching};

/// Pre-trains a language model on this machine, or on the GPUs in a hosts file
#[derive(Parser)]
#[command(name = "coord", version)]
pub(super) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train; run again with the same --output_dir to resume
    Launch(Box<LaunchCommand>),
    /// Run your own program on every rank, in torchrun's environment
    Run(Box<super::run_flags::RunFlags>),
    /// Show a job's state, step and ranks, with their step times
    Status {
        /// The job's --output_dir
        dir: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show what a job and its ranks have said
    Logs(watching::LogsFlags),
    /// Write a job's charts, hosts and events as one HTML file
    Report(watching::ReportFlags),
    /// Save a checkpoint and end a job
    Stop {
        /// The job's --output_dir
        dir: PathBuf,
    },
    /// Show what fits a GPU of a given size, without one at hand
    Plan(super::plan::Flags),
    /// Check drivers, libraries, GPUs and the network, here or on every host
    Doctor(super::doctor::Flags),
    /// Show the tokens that a model expects in place of [MASK]
    FillMask(fill_mask::Flags),
    /// Make a cluster's keys: DIR/coordinator and DIR/worker
    Keys(super::keys::Flags),
    /// Install the worker as a service on every host, through ssh
    Deploy(crate::deploy::Flags),
    /// Hold every operation on each GPU of this machine to the scalar reference
    CheckGpu(CheckFlags),
}

pub fn main(registry: &Registry) -> ExitCode {
    exit::run(|| {
        if let Some(result) = internal::run_if_asked(registry) {
            return result;
        }
        if std::env::args_os().nth(1).is_some_and(|word| word == "launch" || word == "run") {
            output::write_in_background()?;
        }
        let args = super::run_flags::complete::<Cli>(std::env::args_os().collect()).or_refuse()?;
        let program = config_file::merge(adapt(Cli::command()), &args).or_refuse()?;
        match flags::parse_with::<Cli>(program, args).command {
            Command::Launch(command) => crate::launch::run(&command, registry),
            Command::Run(flags) => crate::run::run(&flags),
            Command::Status { dir, json } => watching::status(&dir, json),
            Command::Logs(flags) => watching::logs(flags),
            Command::Report(flags) => watching::report(flags),
            Command::Stop { dir } => stop(&dir),
            Command::Plan(flags) => super::plan::run(&flags, registry),
            Command::Doctor(flags) => super::doctor::run(flags),
            Command::FillMask(flags) => fill_mask::run(&flags, registry),
            Command::Keys(flags) => super::keys::run(&flags),
            Command::Deploy(flags) => crate::deploy::run(&flags),
            Command::CheckGpu(flags) => super::gpu_check::run(&flags),
        }
    })
}

fn stop(output_dir: &Path) -> Result<()> {
    let folder = &folder_to_read(output_dir).or_refuse()?;
    let was_running = status::stop(folder)?;
    if !was_running {
        crate::runtime::block_on(async {
            match coord_coordinator::dismiss_orphans(folder).await? {
                Some(step) => tracing::info!(
                    "the job had no coordinator. Step {step} is saved on its hosts, from where the next launch resumes"
                ),
                None => tracing::info!("no job is running in {}", output_dir.display()),
            }
            Ok(())
        })?;
    }
    // The working folder of a job in S3 is gone by now.
    let Status { state, step, error, restarts, .. } = status::read(&folder_to_read(output_dir)?)?;
    let place = if restarts.is_some() { String::new() } else { format!(" at step {step}") };
    anyhow::ensure!(
        !was_running || state != State::Failed,
        "the job failed{place}: {}",
        error.unwrap_or_default()
    );
    Ok(writeln!(output::Stdout, "{state}{place}")?)
}
