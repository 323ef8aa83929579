//! The flags of `coord run`: torchrun's, and our own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgAction, Args, ValueEnum};
use coord_config::flags::{Device, PageFlags, WorkerFlags};
use coord_config::spelling::{adapt, is_named};
use coord_config::values::{MAX_PROCESSORS, heartbeat_timeout, time};

use super::torchrun_variables;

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
    /// Run the command with Python, whatever its name
    #[arg(long, hide = true, conflicts_with = "module")]
    pub run_path: bool,
    /// Show each rank only its own GPU, and give it 0 for LOCAL_RANK
    #[arg(long)]
    pub virtual_local_rank: bool,
    /// Show the output of only these local ranks; the logs keep all
    #[arg(long, value_name = "N,N", value_delimiter = ',', action = ArgAction::Set)]
    pub local_ranks_filter: Vec<u32>,
    /// What goes before each line; it may hold ${rank}, ${local_rank}, ${role_name} and ${hostname}
    #[arg(long, value_name = "TEXT", default_value = "[rank ${rank}] ")]
    pub log_line_prefix_template: String,
    /// Also give the local rank as an argument, in this spelling
    #[arg(long, value_name = "NAME")]
    pub local_rank_arg: Option<LocalRankArgument>,
    /// A variable to pass on: NAME, NAME=VALUE or 'PREFIX*'; may be repeated
    #[arg(long, short = 'x', value_name = "NAME")]
    pub env: Vec<OsString>,
    /// For the logs, the status and collected files [default: a new folder, temporary unless --copy is given]
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    pub output_dir: Option<PathBuf>,

    /// A hosts file [default: run on this machine]
    #[arg(long, help_heading = "Where", value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, help_heading = "Where", value_name = "DIR")]
    pub keys: Option<PathBuf>,
    #[command(flatten)]
    pub workers: WorkerFlags,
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
    /// A folder of code to copy to every host; what the ranks write in it comes back to --output_dir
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
    /// The signals that stop the run; add SIGUSR1 or SIGUSR2, which are otherwise only passed on
    #[arg(long, help_heading = "Failures", value_name = "NAMES", value_delimiter = ',', action = ArgAction::Set, default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", value_parser = signal_name)]
    pub signals_to_handle: Vec<String>,
    /// How long a restart waits for the fewest hosts that --nnodes allows
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "60s", value_parser = time)]
    pub join_timeout: Duration,
    /// The silence after which a host, or the coordinator, counts as lost
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "30s", value_parser = heartbeat_timeout)]
    pub heartbeat_timeout: Duration,

    #[command(flatten)]
    pub page: PageFlags,
    #[command(flatten)]
    pub unused: Unused,
}

/// Flags of torchrun's that have nothing left to do, or that are refused.
#[derive(Args)]
pub struct Unused {
    #[arg(long, hide = true, value_parser = only(&["0"], "`coord run` is typed once, not on every host. List the hosts in --nodes"))]
    node_rank: Option<String>,
    #[arg(long, hide = true)]
    rdzv_backend: Option<String>,
    #[arg(long, hide = true)]
    pub rdzv_endpoint: Option<String>,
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
    #[arg(long, hide = true)]
    exit_barrier_timeout: Option<String>,
    #[arg(long, hide = true, value_parser = only(&["null"], "coord has no event handlers. Its events are in logs/coordinator.log"))]
    event_log_handler: Option<String>,
    #[arg(long, hide = true, value_parser = only(&["default"], "coord loads no plug-ins. Each rank's output is kept in logs/"))]
    logs_specs: Option<String>,
    #[arg(long, hide = true, value_parser = only(&[""], NO_DUPLICATES))]
    duplicate_stdout_filters: Option<String>,
    #[arg(long, hide = true, value_parser = only(&[""], NO_DUPLICATES))]
    duplicate_stderr_filters: Option<String>,
    #[arg(long, hide = true, value_parser = only(&[], "coord binds no rank to processors. Start your program with numactl"))]
    numa_binding: Option<String>,
    #[arg(long, hide = true, value_parser = only(&[], "use `coord completions SHELL`"))]
    print_completion: Option<String>,
}

const NO_DUPLICATES: &str = "coord writes no filtered logs. Search the files in logs/ with grep";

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
            (&self.exit_barrier_timeout, "--exit_barrier_timeout", "a run waits for all its ranks"),
        ];
        all.into_iter().filter_map(|(value, flag, why)| value.as_ref().map(|_| (flag, why)))
    }
}

/// Refuses any value but those that ask for what we do anyway.
fn only(
    values: &'static [&str],
    why: &'static str,
) -> impl Fn(&str) -> Result<String, &'static str> + Clone {
    move |text| if values.contains(&text) { Ok(text.into()) } else { Err(why) }
}

fn signal_name(text: &str) -> Result<String, String> {
    let known = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"];
    match known.contains(&text.trim()) {
        true => Ok(text.trim().into()),
        false => Err(format!("expected some of {}", known.join(","))),
    }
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
/// not respelled as our flags are. Adds the flags that torchrun's variables stand for.
pub fn complete<Cli: clap::Parser>(mut args: Vec<OsString>) -> Result<Vec<OsString>> {
    if !args.iter().any(|word| word == "run") {
        return Ok(args);
    }
    let mut program = adapt(Cli::command());
    program.build();
    let (mut command, mut at) = (&program, 1);
    let (mut first_flag, mut given) = (1, vec![]);
    let word = |at: usize| args.get(at).map(|word| word.to_string_lossy());
    while let Some(current) = word(at).filter(|word| word != "--") {
        at += 1;
        let (name, has_value) =
            current.split_once('=').map_or((&*current, false), |it| (it.0, true));
        let flag = command.get_arguments().find(|arg| match name.strip_prefix("--") {
            Some(name) => is_named(arg, &name.replace('-', "_")),
            None => arg.get_short().is_some_and(|short| name == format!("-{short}")),
        });
        given.extend(flag.map(clap::Arg::get_id));
        match flag.filter(|_| !has_value) {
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
                Some(subcommand) => (command, first_flag) = (subcommand, at),
                None => break,
            },
        }
    }
    if command.get_name() == "run" {
        args.splice(first_flag..first_flag, torchrun_variables::flags(command, &given)?);
    }
    Ok(args)
}
