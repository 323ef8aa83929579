//! The worker that a launch without `--nodes` starts for itself, on loopback.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_coordinator::hosts::{Devices, Host};
use coord_cuda::KERNEL_CACHE_VARIABLE;
use coord_model::Registry;
use coord_transport::{Keys, Role};
use coord_worker::{Offer, Settings};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::cli::launch_flags::Device;

pub const SUBCOMMAND: &str = "__worker";
const DEADLINE: Duration = Duration::from_secs(30);

pub struct LocalWorker {
    child: Child,
    pub host: Host,
}

impl LocalWorker {
    pub async fn start(
        device: Device,
        ranks: Option<u32>,
        state_dir: &Path,
        keys: &Path,
    ) -> Result<Self> {
        let offer = match device {
            Device::Auto => "auto",
            Device::Cpu => "cpu",
            Device::Cuda => "cuda",
        };
        let mut command = Command::new(std::env::current_exe()?);
        command.args([SUBCOMMAND, offer, &ranks.unwrap_or(1).to_string()]).arg(state_dir).arg(keys);
        command.envs(kernel_cache().map(|folder| (KERNEL_CACHE_VARIABLE, folder)));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C is for the coordinator, which needs its worker for the last checkpoint.
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let line = tokio::time::timeout(DEADLINE, lines.next_line())
            .await
            .context("the local worker did not start")??;
        let Some(address) =
            line.and_then(|line| line.rsplit(' ').next()?.parse::<SocketAddr>().ok())
        else {
            let mut complaint = String::new();
            child.stderr.take().expect("it is piped").read_to_string(&mut complaint).await?;
            bail!("the local worker did not start: {}", complaint.trim());
        };
        let devices = ranks.map_or(Devices::All, Devices::First);
        Ok(Self {
            child,
            host: Host { name: address.ip().to_string(), port: address.port(), devices },
        })
    }

    /// Waiting closes its standard input, which is its sign to go.
    pub async fn dismiss(mut self) {
        let _ = tokio::time::timeout(DEADLINE, self.child.wait()).await;
    }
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

/// The child's side. It ends when its standard input closes, so it never outlives the launch.
pub fn serve(args: &[OsString], registry: &Registry) -> Result<()> {
    let [offer, slots, state_dir, keys] = args else { bail!("only `coord launch` can start this") };
    let slots = slots.to_string_lossy().parse()?;
    let settings = Settings {
        listen: (Ipv4Addr::LOCALHOST, 0).into(),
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
    };
    crate::cli::worker::serve(settings, launch_is_gone)
}
