//! Reads the GPUs' sensors while a job holds the worker. A child process does it, so that a stuck
//! driver cannot hang the worker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_job::GpuStats;
use coord_os::process::{own_program, set_apart};
use coord_proto::wire::GpuReadings;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::{MONITOR_SUBCOMMAND, metrics};

const INTERVAL: Duration = Duration::from_secs(2);
/// Older readings are withdrawn.
const STALE_AFTER: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// By UUID.
type Readings = BTreeMap<String, GpuStats>;

/// The child ends when this is dropped.
pub struct GpuMonitor {
    readings: watch::Receiver<Readings>,
    task: JoinHandle<()>,
}

impl GpuMonitor {
    pub fn start(uuids: Vec<String>) -> Self {
        let (sender, readings) = watch::channel(Readings::new());
        let publish = move |readings: Readings| {
            metrics::note(|it| it.gpu_stats.clone_from(&readings));
            sender.send_replace(readings);
        };
        let task = tokio::spawn(async move {
            for attempt in 0u64.. {
                let Err(error) = follow(&uuids, &publish).await;
                publish(Readings::new());
                if attempt == 0 {
                    tracing::warn!("the GPUs' sensors cannot be read for now: {error:#}");
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        });
        Self { readings, task }
    }

    /// Those that have come since the last call.
    pub fn new_readings(&mut self) -> Option<GpuReadings> {
        let readings = self.readings.borrow_and_update();
        let gpus = readings.iter().map(|(uuid, stats)| (uuid.clone(), stats.clone().into()));
        readings.has_changed().then(|| GpuReadings { gpus: gpus.collect() })
    }
}

impl Drop for GpuMonitor {
    fn drop(&mut self) {
        self.task.abort();
        metrics::note(|it| it.gpu_stats.clear());
    }
}

async fn follow(uuids: &[String], publish: &impl Fn(Readings)) -> Result<Infallible> {
    let mut program = own_program();
    set_apart(&mut program).arg(MONITOR_SUBCOMMAND).args(uuids).kill_on_drop(true);
    let mut child =
        program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    loop {
        match timeout(STALE_AFTER, lines.next_line()).await {
            // NVIDIA's libraries may print lines of their own.
            Ok(line) => {
                serde_json::from_str(&line?.context("the process that asks NVML has ended")?)
                    .map_or((), publish)
            }
            Err(_) => publish(Readings::new()),
        }
    }
}

/// The child's side. It prints a line at each interval, until its worker has gone.
pub fn print_gpu_stats(uuids: &[&str]) -> Result<()> {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    // A scheduler's warning to the whole job is no reason to stop.
    coord_os::signals::survive_scheduler()?;
    let sensors = coord_nvidia::Sensors::open()?;
    loop {
        let read = |&uuid: &&str| Some((uuid.to_owned(), sensors.read(uuid)?));
        let readings: Readings = uuids.iter().filter_map(read).collect();
        writeln!(io::stdout(), "{}", serde_json::to_string(&readings)?)?;
        std::thread::sleep(INTERVAL);
    }
}
