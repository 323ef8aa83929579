//! The flags of `coord run`: torchrun's, and our own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, ValueEnum};
use coord_cluster::workers::Source;
use coord_config::flags::{Device, PageFlags, WorkerFlags};
use coord_config::log_ignored;
use coord_config::values::{MAX_PROCESSORS, heartbeat_timeout, time};
use coord_job::DeviceKind;
use coord_run::{Checkpoints, CommandLine, Rules, RunOptions};

#[derive(Clone, Copy, PartialEq)]
enum RanksPerHost {
    Count(u32),
    Gpu,
    Cpu,
    Auto,
}

#[derive(Clone, Copy, ValueEnum)]
enum LocalRankArgument {
    #[value(name = "local_rank", alias = "--local_rank")]
    Underscore,
    #[value(name = "local-rank", alias = "--local-rank")]
    Dash,
}

#[derive(Args)]
pub struct RunFlags {
    /// The program and its arguments; a .py file is run by Python
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// The command is a module, as for python -m
    #[arg(long, short, conflicts_with = "no_python")]
    module: bool,
    /// Run a .py file directly
    #[arg(long)]
    no_python: bool,
    /// Run the command with Python, whatever its name
    #[arg(long, hide = true, conflicts_with = "module")]
    run_path: bool,
    /// Show each rank only its own GPU, and give it 0 for LOCAL_RANK
    #[arg(long)]
    virtual_local_rank: bool,
    /// Show the output of only these local ranks; the logs keep all
    #[arg(long, value_name = "N,N", value_delimiter = ',', action = ArgAction::Set)]
    local_ranks_filter: Vec<u32>,
    /// What goes before each line; it may hold ${rank}, ${local_rank}, ${role_name} and ${hostname}
    #[arg(long, value_name = "TEXT", default_value = "[rank ${rank}] ")]
    log_line_prefix_template: String,
    /// Also give the local rank as an argument, in this spelling
    #[arg(long, value_name = "NAME")]
    local_rank_arg: Option<LocalRankArgument>,
    /// A variable to pass on: NAME, NAME=VALUE or 'PREFIX*'; may be repeated
    #[arg(long, short = 'x', value_name = "NAME")]
    env: Vec<OsString>,
    /// For the logs, the status and collected files [default: a new folder, temporary unless --copy is given]
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    output_dir: Option<PathBuf>,

    /// A hosts file [default: run on this machine]
    #[arg(long, help_heading = "Where", value_name = "FILE")]
    nodes: Option<PathBuf>,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, help_heading = "Where", value_name = "DIR")]
    keys: Option<PathBuf>,
    #[command(flatten)]
    workers: WorkerFlags,
    /// How many of the hosts to use, or the fewest and the most [default: all]
    #[arg(long, help_heading = "Where", value_name = "N|MIN:MAX", value_parser = host_counts)]
    nnodes: Option<(usize, usize)>,
    /// Ranks on each host: a number, gpu, cpu or auto [default: one for each GPU or slot]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = ranks_per_host)]
    nproc_per_node: Option<RanksPerHost>,
    /// Run on this machine, even inside a Slurm allocation
    #[arg(long, help_heading = "Where")]
    standalone: bool,
    /// auto takes the GPUs if there are any
    #[arg(long, help_heading = "Where", value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// MASTER_ADDR [default: an address of rank 0's host that the others reach]
    #[arg(long, help_heading = "Where", value_name = "ADDRESS")]
    master_addr: Option<String>,
    /// MASTER_PORT [default: a free one]
    #[arg(long, help_heading = "Where", value_name = "PORT")]
    master_port: Option<u16>,
    /// ROLE_NAME
    #[arg(long, help_heading = "Where", value_name = "NAME", default_value = "default")]
    role: String,
    /// TORCHELASTIC_RUN_ID [default: a new one]
    #[arg(long, help_heading = "Where", value_name = "ID")]
    rdzv_id: Option<String>,

    /// The ranks' working folder [default: this one, or the copy that --copy makes]
    #[arg(long, help_heading = "Files", value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// A folder of code to copy to every host; what the ranks write in it comes back to --output_dir
    #[arg(long, help_heading = "Files", value_name = "DIR")]
    copy: Option<PathBuf>,
    /// Shards (files, globs, commas, a folder); each rank finds its own in COORD_SHARDS
    #[arg(long, help_heading = "Files", num_args = 1.., value_name = "FILES")]
    input_file: Vec<String>,
    /// A folder that the program saves in, to collect from the hosts and offer at each start
    #[arg(long, help_heading = "Files", value_name = "DIR", requires = "output_dir")]
    checkpoint_dir: Option<PathBuf>,
    /// How often to look for new checkpoints
    #[arg(long, help_heading = "Files", value_name = "TIME", default_value = "5s", value_parser = positive_time)]
    collect_interval: Duration,

    /// How often a failure may restart all ranks
    #[arg(long, help_heading = "Failures", value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// Count it as a failure when no rank prints for this long
    #[arg(long, help_heading = "Failures", value_name = "TIME", value_parser = positive_time)]
    silence_timeout: Option<Duration>,
    /// From the signal that ends a rank to SIGKILL
    #[arg(long, alias = "shutdown_timeout", help_heading = "Failures", value_name = "TIME", default_value = "30s", value_parser = time)]
    grace_period: Duration,
    /// The signals that stop the run; add SIGUSR1 or SIGUSR2, which are otherwise only passed on
    #[arg(long, help_heading = "Failures", value_name = "NAMES", value_delimiter = ',', action = ArgAction::Set, default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT", value_parser = signal_name)]
    signals_to_handle: Vec<String>,
    /// How long a restart waits for the fewest hosts that --nnodes allows
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "60s", value_parser = time)]
    join_timeout: Duration,
    /// The silence after which a host, or the coordinator, counts as lost
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "30s", value_parser = heartbeat_timeout)]
    heartbeat_timeout: Duration,

    #[command(flatten)]
    page: PageFlags,
    #[command(flatten)]
    unused: Unused,
}

impl RunFlags {
    pub fn into_options(self) -> Result<RunOptions> {
        self.unused.given().for_each(|(flag, why)| log_ignored(flag, why));
        let source = self.source()?;
        let command = CommandLine {
            words: self.command,
            is_python: (self.module || self.run_path)
                .then_some(true)
                .or(self.no_python.then_some(false)),
            is_module: self.module,
            local_rank_flag: self.local_rank_arg.map(|spelling| match spelling {
                LocalRankArgument::Underscore => "local_rank",
                LocalRankArgument::Dash => "local-rank",
            }),
        };
        anyhow::ensure!(
            self.device != Device::Wgpu,
            "--device wgpu is for `coord launch`. Your program chooses its own library: give --device cpu"
        );
        let processors = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let (device, ranks_per_host, cpu_slots) = match self.nproc_per_node {
            None => (self.device.kind(), None, 1),
            Some(RanksPerHost::Count(count)) => (self.device.kind(), Some(count), count),
            Some(RanksPerHost::Auto) => (self.device.kind(), None, processors),
            Some(RanksPerHost::Gpu) => (Some(DeviceKind::Cuda), None, processors),
            Some(RanksPerHost::Cpu) => (Some(DeviceKind::Cpu), None, processors),
        };
        let interval = self.collect_interval;
        Ok(RunOptions {
            program: command.program(),
            environment: command.variables(&self.env)?,
            output_dir: self.output_dir,
            page_listen: self.page.page_listen,
            source,
            keys: self.keys,
            host_counts: self.nnodes,
            device,
            ranks_per_host,
            cpu_slots,
            working_folder: self.workdir,
            copy: self.copy,
            input_files: self.input_file,
            checkpoints: self.checkpoint_dir.map(|folder| Checkpoints { folder, interval }),
            master_address: self.master_addr,
            master_port: self.master_port,
            role: self.role,
            run_id: self.rdzv_id,
            rules: Rules {
                min_hosts: 1,
                max_restarts: self.max_restarts,
                grace: self.grace_period,
                silence_timeout: self.silence_timeout,
                join_timeout: self.join_timeout,
            },
            heartbeat_timeout: self.heartbeat_timeout,
            virtual_local_rank: self.virtual_local_rank,
            signals_to_handle: self.signals_to_handle,
            shown_local_ranks: self.local_ranks_filter,
            line_prefix: self.log_line_prefix_template,
        })
    }

    fn source(&self) -> Result<Source> {
        if !self.standalone {
            let source = Source::of(&self.workers, self.nodes.as_deref(), None)?;
            // Started on every host, as torchrun is, each would train alone.
            let awaits_others = self.unused.rdzv_endpoint.is_some()
                && self.nnodes.is_some_and(|(_, most)| most > 1);
            ensure!(
                !awaits_others || !matches!(source, Source::Local),
                "no other host can join through --rdzv_endpoint: `coord run` is typed once, not on every host. List the hosts in --nodes"
            );
            return Ok(source);
        }
        ensure!(
            self.nodes.is_none(),
            "--standalone means this machine alone. Leave it or --nodes out"
        );
        Ok(Source::Local)
    }
}

/// Flags of torchrun's that have nothing left to do, or that are refused.
#[derive(Args)]
struct Unused {
    #[arg(long, hide = true, value_parser = only(&["0"], "`coord run` is typed once, not on every host. List the hosts in --nodes"))]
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
    fn given(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let meeting = "coord brings the hosts together";
        let output = "all output is shown and kept";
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
