//! The flags of `coord run`: torchrun's, and our own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::fault_flags::{heartbeat_timeout, time};
use super::flags;
use super::launch_flags::{Device, MAX_PROCESSORS};

#[derive(Clone, Copy, PartialEq)]
pub enum RanksPerHost {
    Count(u32),
    Gpu,
    Cpu,
    Auto,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LocalRankArgument {
    #[value(name = "local_rank", alias = "--local_rank")]
    Underscore,
    #[value(name = "local-rank", alias = "--local-rank")]
    Dash,
}

#[derive(Args)]
pub struct RunFlags {
    /// The program and its arguments; a .py file is run by Python
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    /// The command is a module, as for python -m
    #[arg(long, short, conflicts_with = "no_python")]
    pub module: bool,
    /// Run a .py file directly
    #[arg(long)]
    pub no_python: bool,
    /// Also give the local rank as an argument, in this spelling
    #[arg(long, value_name = "NAME")]
    pub local_rank_arg: Option<LocalRankArgument>,
    /// A variable to pass on: NAME, NAME=VALUE or 'PREFIX*'; may be repeated
    #[arg(long, short = 'x', value_name = "NAME")]
    pub env: Vec<OsString>,
    /// For the logs, the status and collected checkpoints [default: a new temporary folder]
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    pub output_dir: Option<PathBuf>,

    /// A hosts file [default: run on this machine]
    #[arg(long, help_heading = "Where", value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, help_heading = "Where", value_name = "DIR")]
    pub keys: Option<PathBuf>,
    #[command(flatten)]
    pub workers: crate::workers::WorkerFlags,
    /// How many of the hosts to use, or the fewest and the most [default: all]
    #[arg(long, help_heading = "Where", value_name = "N|MIN:MAX", value_parser = host_counts)]
    pub nnodes: Option<(usize, usize)>,
    /// Ranks on each host: a number, gpu, cpu or auto [default: one for each GPU or slot]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = ranks_per_host)]
    pub nproc_per_node: Option<RanksPerHost>,
    /// Run on this machine, even inside a Slurm allocation
    #[arg(long, help_heading = "Where")]
    pub standalone: bool,
    /// auto takes the GPUs if there are any
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// MASTER_ADDR [default: an address of rank 0's host that the others reach]
    #[arg(long, help_heading = "Where", value_name = "ADDRESS")]
    pub master_addr: Option<String>,
    /// MASTER_PORT [default: a free one]
    #[arg(long, help_heading = "Where", value_name = "PORT")]
    pub master_port: Option<u16>,
    /// ROLE_NAME
    #[arg(long, help_heading = "Where", value_name = "NAME", default_value = "default")]
    pub role: String,
    /// TORCHELASTIC_RUN_ID [default: a new one]
    #[arg(long, help_heading = "Where", value_name = "ID")]
    pub rdzv_id: Option<String>,

    /// The ranks' working folder [default: this one, or the copy that --copy makes]
    #[arg(long, help_heading = "Files", value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// A folder of code to copy to every host, for as long as the run lasts
    #[arg(long, help_heading = "Files", value_name = "DIR")]
    pub copy: Option<PathBuf>,
    /// Shards (files, globs, commas, a folder); each rank finds its own in COORD_SHARDS
    #[arg(long, help_heading = "Files", num_args = 1.., value_name = "FILES")]
    pub input_file: Vec<String>,
    /// A folder that the program saves in, to collect from the hosts and offer at each start
    #[arg(long, help_heading = "Files", value_name = "DIR", requires = "output_dir")]
    pub checkpoint_dir: Option<PathBuf>,
    /// How often to look for new checkpoints
    #[arg(long, help_heading = "Files", value_name = "TIME", default_value = "5s", value_parser = positive_time)]
    pub collect_interval: Duration,

    /// How often a failure may restart all ranks
    #[arg(long, help_heading = "Failures", value_name = "N", default_value_t = 0)]
    pub max_restarts: u32,
    /// Count it as a failure when no rank prints for this long
    #[arg(long, help_heading = "Failures", value_name = "TIME", value_parser = positive_time)]
    pub silence_timeout: Option<Duration>,
    /// From the signal that ends a rank to SIGKILL
    #[arg(long, alias = "shutdown_timeout", help_heading = "Failures", value_name = "TIME", default_value = "30s", value_parser = time)]
    pub grace_period: Duration,
    /// How long a restart waits for the fewest hosts that --nnodes allows
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "60s", value_parser = time)]
    pub join_timeout: Duration,
    /// The silence after which a host, or the coordinator, counts as lost
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "30s", value_parser = heartbeat_timeout)]
    pub heartbeat_timeout: Duration,

    #[command(flatten)]
    pub page: super::watching::PageFlags,
    #[command(flatten)]
    pub unused: Unused,
}

/// Flags of torchrun's that have nothing left to do.
#[derive(Args)]
pub struct Unused {
    #[arg(long, hide = true, value_parser = node_rank)]
    node_rank: Option<String>,
    #[arg(long, hide = true)]
    rdzv_backend: Option<String>,
    #[arg(long, hide = true)]
    rdzv_endpoint: Option<String>,
    #[arg(long, hide = true)]
    rdzv_conf: Option<String>,
    #[arg(long, hide = true)]
    local_addr: Option<String>,
    #[arg(long, hide = true)]
    monitor_interval: Option<String>,
    #[arg(long, hide = true)]
    start_method: Option<String>,
    #[arg(long, short, hide = true)]
    redirects: Option<String>,
    #[arg(long, short, hide = true)]
    tee: Option<String>,
}

impl Unused {
    /// Those that were given, each with the reason.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let (meeting, output) = ("coord brings the hosts together", "all output is shown and kept");
        let all = [
            (&self.node_rank, "--node_rank", meeting),
            (&self.rdzv_backend, "--rdzv_backend", meeting),
            (&self.rdzv_endpoint, "--rdzv_endpoint", meeting),
            (&self.rdzv_conf, "--rdzv_conf", meeting),
            (&self.local_addr, "--local_addr", meeting),
            (&self.monitor_interval, "--monitor_interval", "an exit is seen at once"),
            (&self.start_method, "--start_method", "each rank is a program of its own"),
            (&self.redirects, "--redirects", output),
            (&self.tee, "--tee", output),
        ];
        all.into_iter().filter_map(|(value, flag, why)| value.as_ref().map(|_| (flag, why)))
    }
}

fn node_rank(text: &str) -> Result<String, &'static str> {
    let why = "`coord run` is typed once, not on every host. List the hosts in --nodes";
    if text == "0" { Ok(text.into()) } else { Err(why) }
}

fn host_counts(text: &str) -> Result<(usize, usize), &'static str> {
    let (fewest, most) = text.split_once(':').unwrap_or((text, text));
    let counts = fewest.parse().ok().zip(most.parse().ok());
    counts
        .filter(|(fewest, most)| (1..=*most).contains(fewest))
        .ok_or("expected a number from 1, or a range such as 2:4")
}

fn ranks_per_host(text: &str) -> Result<RanksPerHost, String> {
    match (text, text.parse()) {
        ("gpu", _) => Ok(RanksPerHost::Gpu),
        ("cpu", _) => Ok(RanksPerHost::Cpu),
        ("auto", _) => Ok(RanksPerHost::Auto),
        (_, Ok(count @ 1..=MAX_PROCESSORS)) => Ok(RanksPerHost::Count(count as u32)),
        _ => Err(format!("expected gpu, cpu, auto, or a number in 1..={MAX_PROCESSORS}")),
    }
}

fn positive_time(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or("expected a time above zero")
}

/// Puts `--` before the user's command, which torchrun does not ask for, so that its arguments are
/// not respelled as our flags are.
pub fn set_command_apart<Cli: clap::Parser>(mut args: Vec<OsString>) -> Vec<OsString> {
    if !args.iter().any(|word| word == "run") {
        return args;
    }
    let mut program = flags::adapt(Cli::command());
    program.build();
    let (mut command, mut at) = (&program, 1);
    let word = |at: usize| args.get(at).map(|word| word.to_string_lossy());
    while let Some(current) = word(at).filter(|word| word != "--") {
        at += 1;
        let flag = command.get_arguments().find(|arg| match current.strip_prefix("--") {
            Some(name) => flags::is_named(arg, &name.replace('-', "_")),
            None => arg.get_short().is_some_and(|short| current == format!("-{short}")),
        });
        match flag {
            Some(flag) if flag.is_require_equals_set() => {
                let is_spelled_out = word(at).is_some_and(|next| next == "True" || next == "False");
                at += usize::from(is_spelled_out);
            }
            Some(flag) if flag.get_action().takes_values() => {
                let takes_many = flag.get_num_args().is_some_and(|count| count.max_values() > 1);
                let is_value = |next: &str| !next.starts_with('-') && !next.ends_with(".py");
                at += 1;
                while takes_many && word(at).is_some_and(|next| is_value(&next)) {
                    at += 1;
                }
            }
            _ if current.starts_with('-') => {}
            _ if command.get_name() == "run" => {
                args.insert(at - 1, "--".into());
                break;
            }
            _ => match command.find_subcommand(&*current) {
                Some(subcommand) => command = subcommand,
                None => break,
            },
        }
    }
    args
}
