//! `coord doctor`: examines this machine, or every host in a hosts file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use coord_cluster::doctor::{self, Examination};
use coord_cluster::workers::Source;
use coord_config::flags::WorkerFlags;
use coord_job::OrRefuse;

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
    doctor::run(source, flags.keys, examination, flags.json)
}
