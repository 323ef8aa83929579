//! The command line of `coord-worker`.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use coord_config::values::{MAX_PROCESSORS, http_address};
use coord_job::DEFAULT_PORT;
use coord_job::OrRefuse;
use coord_model::Registry;
use coord_os::signals::{SignalKind, signal};
use coord_telemetry::output;
use coord_transport::{Keys, Role};
use coord_worker::{Offer, Settings, Shutdown, Worker};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;

use super::{exit, flags, internal, systemd};

const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// Begins the line that tells a starter where the worker is.
pub const LISTENING: &str = "listening on ";
pub const DEFAULT_CACHE_GIB: u16 = 8;

/// Offers this host's GPUs to `coord launch`, and runs a rank on each that a job takes
#[derive(Parser)]
#[command(name = "coord-worker", version)]
pub(super) struct Cli {
    /// Where to listen; 0.0.0.0:7070 serves other hosts, and port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:7070", value_parser = listen_address)]
    listen: SocketAddr,
    /// A folder of this worker's own, for cached data and checkpoints on their way
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The folder that `coord keys` made, or its worker part [default: ~/.config/coord/keys]
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// Offer this many CPU ranks instead of GPUs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    cpu_slots: Option<u32>,
    /// Disk space for cached blocks of shards, in GiB
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CACHE_GIB)]
    cache_gib: u16,
    /// Also serve gRPC health, and nothing else, here without TLS, for Kubernetes' probes
    #[arg(long, value_name = "ADDR:PORT")]
    health_listen: Option<SocketAddr>,
    /// Where to serve /metrics for Prometheus [default: nowhere]
    #[arg(long, value_name = "ADDR:PORT", value_parser = http_address)]
    metrics_listen: Option<SocketAddr>,
}

fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let without_port = text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, DEFAULT_PORT)).ok();
    without_port
        .or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or("expected an address and a port, such as 0.0.0.0:7070")
}

pub fn main(registry: &Registry) -> ExitCode {
    exit::run(|| {
        if let Some(result) = internal::run_if_asked(registry) {
            return result;
        }
        let cli: Cli = flags::parse(std::env::args_os());
        output::write_in_background()?;
        let _metrics =
            cli.metrics_listen.map(coord_worker::serve_metrics).transpose().or_refuse()?;
        let settings = Settings {
            listen: cli.listen,
            keys: load_keys(&cli).or_refuse()?,
            state_dir: cli.state_dir,
            state_moves: None,
            offer: cli.cpu_slots.map_or(Offer::Gpus, Offer::CpuSlots),
            cache_bytes: u64::from(cli.cache_gib) << 30,
            keeps_cache: true,
            tasks: registry.names(),
        };
        serve(settings, cli.health_listen, None)
    })
}

fn load_keys(cli: &Cli) -> Result<Keys> {
    let folder = match &cli.keys {
        Some(folder) => folder.clone(),
        None => {
            ensure!(
                cli.listen.ip().is_loopback(),
                "listening on {} needs --keys. Make a cluster's keys once with `coord keys DIR`, copy \
                 DIR/worker to this host, and pass that copy as --keys",
                cli.listen
            );
            coord_transport::ensure_default_keys()?
        }
    };
    Keys::load(&folder, Role::Worker)
}

/// Prints `listening on ADDRESS`, then serves until a signal or `dismissal`. The first signal lets
/// the ranks finish their step. A second does not, unless a launch is there to dismiss the worker:
/// Slurm signals a job that it pre-empts twice.
pub fn serve(
    settings: Settings,
    health_listen: Option<SocketAddr>,
    dismissal: Option<LocalBoxFuture<Shutdown>>,
) -> Result<()> {
    output::write_in_background()?;
    crate::runtime::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::spawn(watch_expiry(settings.keys.clone()));
        let (listen, state_dir) = (settings.listen, settings.state_dir.clone());
        let worker = Worker::bind(settings).await.map_err(|error| match dismissal {
            Some(_) => crate::workers::guest::without_flags(error, listen, &state_dir),
            None => error,
        });
        let worker = worker.or_refuse()?;
        let probes = listen_for_probes(health_listen).await.or_refuse()?;
        output::print(format!("{LISTENING}{}\n", worker.address()?));
        if let Some(listener) = probes {
            output::print(format!("health on {}\n", listener.local_addr()?));
            tokio::spawn(worker.health().serve_plainly(listener));
        }
        systemd::note_ready(worker.address()?);
        // Schedulers send this to every process of a job, and it is meant for the coordinator.
        let _ignored = signal(SignalKind::user_defined1())?;
        let (is_attended, mut signals) = (dismissal.is_some(), 0);
        let mut dismissal = dismissal.unwrap_or_else(|| std::future::pending().boxed()).fuse();
        let shutdown = async || {
            tokio::select! {
                _ = terminate.recv() => signals += 1,
                _ = interrupt.recv() => signals += 1,
                how = &mut dismissal => return how,
            }
            systemd::note_stopping();
            if signals == 1 || is_attended { Shutdown::Drain } else { Shutdown::SaveAndExit }
        };
        worker.serve(shutdown).await
    })
}

async fn listen_for_probes(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    TcpListener::bind(address).await.map(Some).with_context(|| {
        format!("cannot listen on {address}. Choose another address or port with --health_listen")
    })
}

/// A worker may run for longer than its keys last.
async fn watch_expiry(keys: Keys) {
    loop {
        tokio::time::sleep(EXPIRY_CHECK_INTERVAL).await;
        if let Err(error) = keys.check_expiry() {
            tracing::warn!("{error:#}");
        }
    }
}
