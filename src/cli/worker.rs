//! The command line of `coord-worker`.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};
use coord_config::flags::Device;
use coord_config::values::{MAX_PROCESSORS, http_address};
use coord_job::{DEFAULT_PORT, OrRefuse};
use coord_model::Registry;
use coord_telemetry::output;
use coord_transport::{Keys, Role};
use coord_worker::{DEFAULT_CACHE_GIB, Offer, Settings};

use super::flags;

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
    /// What to offer. auto: NVIDIA's GPUs through CUDA, or else any others through wgpu
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// Offer this many CPU ranks instead of GPUs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    cpu_slots: Option<u32>,
    /// Disk space for cached blocks of shards, in GiB
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CACHE_GIB)]
    cache_gib: u16,
    /// Move all weights and data through the coordinator, even where this host can reach them
    #[arg(long)]
    stream_only: bool,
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

pub fn run(registry: &Registry) -> Result<()> {
    let cli: Cli = flags::parse(std::env::args_os());
    output::write_in_background()?;
    let offer = offer(&cli).or_refuse()?;
    let _metrics = cli.metrics_listen.map(coord_worker::serve_metrics).transpose().or_refuse()?;
    let settings = Settings {
        listen: cli.listen,
        keys: load_keys(&cli).or_refuse()?,
        state_dir: cli.state_dir,
        state_moves: None,
        offer,
        cache_bytes: u64::from(cli.cache_gib) << 30,
        keeps_cache: true,
        is_stream_only: cli.stream_only,
        tasks: registry.names(),
    };
    coord_worker::serve(settings, cli.health_listen, None)
}

fn offer(cli: &Cli) -> Result<Offer> {
    Ok(match (cli.device, cli.cpu_slots) {
        (Device::Auto, None) => Offer::Any { takes_adapters: true, cpu_slots: 0 },
        (Device::Auto | Device::Cpu, slots) => Offer::CpuSlots(slots.unwrap_or(1)),
        (Device::Cuda, None) => Offer::Cuda,
        (Device::Wgpu, None) => Offer::Wgpu { software_slots: 1 },
        (_, Some(_)) => {
            bail!("--device asks for GPUs and --cpu_slots for processors. Give only one")
        }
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
