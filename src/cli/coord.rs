//! The command line of `coord`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use coord_config::LaunchCommand;
use coord_config::flags::{EvalFlags, PlanFlags};
use coord_config::spelling::adapt;
use coord_dashboard::LogView;
use coord_job::OrRefuse;
use coord_launch::Sampling;
use coord_model::Registry;
use coord_telemetry::output;

use super::gpu_check::CheckFlags;
use super::{config_file, flags};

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
    Logs {
        /// The job's --output_dir
        dir: PathBuf,
        /// Show only this rank's lines
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// Keep showing new lines until the job ends
        #[arg(long, short)]
        follow: bool,
        /// Begin each line with its time
        #[arg(long, short)]
        timestamps: bool,
    },
    /// Write a job's charts, hosts and events as one HTML file, or compare several jobs
    Report {
        /// Each job's --output_dir
        #[arg(required = true, value_name = "DIR")]
        dirs: Vec<PathBuf>,
        /// Where to write the page; - is standard output [default: DIR/report.html, or comparison.html for several jobs]
        #[arg(long, short, alias = "output", value_name = "FILE")]
        output_file: Option<PathBuf>,
    },
    /// Save a checkpoint and end a job
    Stop {
        /// The job's --output_dir
        dir: PathBuf,
    },
    /// Show what fits a GPU of a given size, without one at hand
    Plan(PlanFlags),
    /// Check drivers, libraries, GPUs and the network, here or on every host
    Doctor(super::doctor::Flags),
    /// Score a model on some text: its loss, perplexity and bits per byte
    Eval(EvalFlags),
    /// Show the tokens that a model expects in place of [MASK]
    FillMask {
        /// A job's --output_dir, a checkpoint, or a Hugging Face folder or hub name
        dir: PathBuf,
        /// Text that holds [MASK] or <mask>, once or more
        text: String,
        /// How many tokens to show for each mask
        #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        top: u32,
    },
    /// Show how a causal model goes on with a text
    Generate {
        /// A job's --output_dir, a checkpoint, or a Hugging Face folder or hub name
        model: PathBuf,
        /// The text to go on with; it is not printed again
        #[arg(allow_hyphen_values = true)]
        prompt: String,
        /// Stop after this many tokens, unless the model ends its text sooner
        #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
        max_new_tokens: u32,
        /// 0 takes the likeliest token each time, and 1 draws by the model's own probabilities
        #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = temperature)]
        temperature: f64,
        /// Makes the draws repeatable [default: a new seed each time]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
    },
    /// Make a cluster's keys: DIR/coordinator and DIR/worker
    Keys(super::keys::Flags),
    /// Install the worker as a service on every host, through ssh
    Deploy(super::deploy::Flags),
    /// Hold every operation on each GPU of this machine to the scalar reference
    CheckGpu(CheckFlags),
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    coord_config::values::from_zero(text).or(Err("expected a number from 0, such as 0.7"))
}

pub fn run(registry: &Registry) -> Result<()> {
    if std::env::args_os().nth(1).is_some_and(|word| word == "launch" || word == "run") {
        output::write_in_background()?;
    }
    let args = super::torchrun::complete::<Cli>(std::env::args_os().collect()).or_refuse()?;
    let program = config_file::merge(adapt(Cli::command()), &args).or_refuse()?;
    match flags::parse_with::<Cli>(program, args).command {
        Command::Launch(command) => coord_launch::launch(&command, registry),
        Command::Run(flags) => coord_run::run(flags.into_options().or_refuse()?),
        Command::Status { dir, json } => coord_dashboard::print_status(&dir, json),
        Command::Logs { dir, rank, follow, timestamps } => {
            coord_dashboard::print_logs(&dir, &LogView { rank, follow, timestamps })
        }
        Command::Report { dirs, output_file } => coord_dashboard::write_report(&dirs, output_file),
        Command::Stop { dir } => coord_coordinator::stop(&dir),
        Command::Plan(flags) => coord_launch::plan(&flags, registry),
        Command::Doctor(flags) => super::doctor::run(flags),
        Command::Eval(flags) => coord_launch::eval(flags, registry),
        Command::FillMask { dir, text, top } => {
            coord_launch::fill_mask(&dir, &text, top as usize, registry)
        }
        Command::Generate { model, prompt, max_new_tokens, temperature, seed } => {
            let sampling = Sampling { max_new_tokens: max_new_tokens as usize, temperature, seed };
            coord_launch::generate(&model, &prompt, &sampling, registry)
        }
        Command::Keys(flags) => super::keys::run(&flags),
        Command::Deploy(flags) => super::deploy::run(flags),
        Command::CheckGpu(flags) => super::gpu_check::run(&flags),
    }
}
