//! The worker that a launch without `--nodes` starts for itself, on loopback.

use std::convert::Infallible;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coord_coordinator::hosts::{Devices, Host};
use coord_cuda::KERNEL_CACHE_VARIABLE;
use coord_model::Registry;
use coord_transport::{Keys, Role};
use coord_worker::{Offer, Settings};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Child;

use crate::cli::launch_flags::{Device, LaunchFlags};

pub const SUBCOMMAND: &str = "__worker";
/// In the job's folder. It outlasts a launch only while it holds a checkpoint.
const STATE_FOLDER: &str = ".coord-worker";
const DEADLINE: Duration = Duration::from_secs(30);
/// For the worker of a launch that was just killed to save and exit.
const PREDECESSOR_DEADLINE: Duration = Duration::from_secs(600);
/// A stop that is sent to every process should reach the coordinator before a new worker does.
const RESTART_DELAY: Duration = Duration::from_millis(200);

pub struct LocalWorker {
    child: Child,
    /// All the arguments but the last, which is the port.
    arguments: Vec<OsString>,
    state_dir: PathBuf,
    pub host: Host,
}

impl LocalWorker {
    pub async fn start(flags: &LaunchFlags, keys: &Path, job_folder: &Path) -> Result<Self> {
        let offer = match flags.device {
            Device::Auto => "auto",
            Device::Cpu => "cpu",
            Device::Cuda => "cuda",
        };
        let state_dir = job_folder.join(STATE_FOLDER);
        await_predecessor(&state_dir).await;
        let slots = flags.ranks.unwrap_or(1).to_string();
        let arguments = vec![offer.into(), slots.into(), state_dir.clone().into(), keys.into()];
        let (child, address) = spawn(&arguments, 0).await?;
        let devices = flags.ranks.map_or(Devices::All, Devices::First);
        let host = Host { name: address.ip().to_string(), port: address.port(), devices };
        Ok(Self { child, arguments, state_dir, host })
    }

    /// Does for this worker what systemd does for the others.
    pub async fn keep_running(&mut self) -> Result<Infallible> {
        loop {
            // Its standard input stays open until this future is dropped, which is its sign to go.
            let _input = self.child.stdin.take();
            self.child.wait().await?;
            tokio::time::sleep(RESTART_DELAY).await;
            self.child = spawn(&self.arguments, self.host.port).await?.0;
        }
    }

    pub async fn dismiss(mut self) {
        let _ = tokio::time::timeout(DEADLINE, self.child.wait()).await;
        if !coord_worker::holds_checkpoints(&self.state_dir) {
            let _ = std::fs::remove_dir_all(&self.state_dir);
        }
    }
}

async fn await_predecessor(state_dir: &Path) {
    let started = Instant::now();
    if coord_worker::is_in_use(state_dir) {
        tracing::info!("waiting for the ranks of the last launch to save and exit");
    }
    while coord_worker::is_in_use(state_dir) && started.elapsed() < PREDECESSOR_DEADLINE {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn spawn(arguments: &[OsString], port: u16) -> Result<(Child, SocketAddr)> {
    let mut command = coord_worker::own_program();
    command.arg(SUBCOMMAND).args(arguments).arg(port.to_string());
    command.envs(kernel_cache().map(|folder| (KERNEL_CACHE_VARIABLE, folder)));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // Ctrl-C is for the coordinator, which needs its worker for the last checkpoint.
    let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    let mut log = child.stderr.take().expect("it is piped");
    let line = tokio::time::timeout(DEADLINE, lines.next_line())
        .await
        .context("the local worker did not start")??;
    let Some(address) = line.and_then(|line| line.rsplit(' ').next()?.parse().ok()) else {
        let mut complaint = String::new();
        log.read_to_string(&mut complaint).await?;
        bail!("the local worker did not start: {}", complaint.trim());
    };
    tokio::spawn(async move { tokio::io::copy(&mut log, &mut tokio::io::sink()).await });
    Ok((child, address))
}

/// The local worker's state folder lasts for one launch, and compiled kernels should outlast it.
fn kernel_cache() -> Option<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    set(KERNEL_CACHE_VARIABLE).or_else(|| {
        let caches =
            set("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
        Some(caches.join("coord/kernels"))
    })
}

/// The child's side. When its standard input closes, any ranks save and exit, and so does it.
pub fn serve(args: &[OsString], registry: &Registry) -> Result<()> {
    let [offer, slots, state_dir, keys, port] = args else {
        bail!("only `coord launch` can start this")
    };
    let slots = slots.to_string_lossy().parse()?;
    let settings = Settings {
        listen: (Ipv4Addr::LOCALHOST, port.to_string_lossy().parse()?).into(),
        state_dir: state_dir.into(),
        keys: Keys::load(Path::new(keys), Role::Worker)?,
        offer: match offer.to_str() {
            Some("cpu") => Offer::CpuSlots(slots),
            Some("cuda") => Offer::Gpus,
            _ => Offer::GpusElseCpuSlots(slots),
        },
        // The shards are on this machine already.
        cache_bytes: 0,
        tasks: registry.names(),
    };
    let launch_is_gone = async {
        let _ = tokio::task::spawn_blocking(|| {
            std::io::copy(&mut std::io::stdin(), &mut std::io::sink())
        })
        .await;
        coord_worker::Shutdown::SaveAndExit
    };
    crate::cli::worker::serve(settings, None, launch_is_gone)
}
