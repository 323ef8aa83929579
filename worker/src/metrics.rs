//! The worker's metrics for Prometheus. They belong to the process, so that the server's thread reads
//! them without asking the task that owns the job.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use coord_job::{Gpu, GpuStats};
use coord_telemetry::http::{Document, Server};
use coord_telemetry::prometheus::Exposition;

#[derive(Clone, Default)]
pub(crate) struct Readings {
    pub has_job: bool,
    pub has_coordinator: bool,
    pub ranks_started: u64,
    pub ranks_ended: u64,
    pub steps: u64,
    pub cache_bytes: u64,
    pub uncollected_bytes: u64,
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub direct: DirectBytes,
    /// As last described, since listing them takes a process and wakes the driver.
    pub gpus: Vec<Gpu>,
    /// By UUID, while there is a job.
    pub gpu_stats: BTreeMap<String, GpuStats>,
}

/// What has not passed through the coordinator.
#[derive(Clone, Default)]
pub(crate) struct DirectBytes {
    pub checkpoints: u64,
    pub weights: u64,
    pub blocks: u64,
}

static READINGS: LazyLock<Mutex<Readings>> = LazyLock::new(Mutex::default);

pub(crate) fn note(change: impl FnOnce(&mut Readings)) {
    change(&mut READINGS.lock().unwrap());
}

/// Serves `/metrics` until the result is dropped.
pub fn serve_metrics(listen: SocketAddr) -> Result<Server> {
    let site = |path: &str| Ok((path == "/metrics").then(describe));
    let server = Server::start(listen, site).with_context(|| {
        format!("cannot listen on {listen}. Choose another address or port with --metrics_listen")
    })?;
    tracing::info!("metrics are at {}metrics", server.url());
    Ok(server)
}

fn describe() -> Document {
    let now = READINGS.lock().unwrap().clone();
    let mut out = Exposition::new("coord-worker");
    let machine = vec![("machine", coord_os::user::host_name())];
    out.gauges("worker_info", "What this host calls itself.", [(machine, 1.0)]);
    out.gauge("worker_busy", "1 while a job holds the worker.", f64::from(now.has_job));
    let attached = f64::from(now.has_coordinator);
    out.gauge("worker_attached", "1 while that job's coordinator is connected.", attached);
    let running = now.ranks_started - now.ranks_ended;
    out.gauge("worker_ranks", "Rank processes that are running.", running as f64);
    out.gauge("worker_cache_bytes", "Cached blocks of shards.", now.cache_bytes as f64);
    let uncollected = now.uncollected_bytes as f64;
    out.gauge("worker_uncollected_bytes", "Checkpoints that earlier jobs have left.", uncollected);
    for (name, help, count) in [
        ("worker_ranks_started", "Rank processes started.", now.ranks_started),
        ("worker_steps", "Steps that this host took part in.", now.steps),
        ("worker_cache_hits", "Blocks that a rank got from the cache.", now.cache_hits),
        ("worker_cache_misses", "Blocks that a rank had to wait for.", now.cache_misses),
    ] {
        out.counters(name, help, [(vec![], count as f64)]);
    }
    let DirectBytes { checkpoints, weights, blocks } = now.direct;
    let direct = [("checkpoints", checkpoints), ("weights", weights), ("blocks", blocks)];
    let direct = direct.map(|(kind, bytes)| (vec![("kind", kind.into())], bytes as f64));
    out.counters("worker_direct_bytes", "Bytes that did not pass through the coordinator.", direct);
    let labels = |gpu: &Gpu| vec![("device", gpu.uuid.clone()), ("device_name", gpu.name.clone())];
    let sizes = now.gpus.iter().map(|gpu| (labels(gpu), gpu.memory_bytes as f64));
    out.gauges("worker_gpu_memory_bytes", "The memory of each GPU that was last offered.", sizes);
    for (name, help, value) in GpuStats::GAUGES {
        let sample = |gpu| Some((labels(gpu), value(now.gpu_stats.get(&gpu.uuid)?)?));
        out.gauges(&format!("worker_{name}"), help, now.gpus.iter().filter_map(sample));
    }
    out.finish()
}
