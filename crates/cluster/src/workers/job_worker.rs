//! A worker that one job has started for itself, as seen from within. It reads a [`WorkerSpec`] from
//! its standard input, and then listens there for the job's end.

use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use coord_job::DeviceKind;
use coord_os::folder::OpenFolder;
use coord_transport::{Keys, Role};
use coord_worker::{DEFAULT_CACHE_GIB, LISTENING, Offer, Settings, Shutdown};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

pub const SUBCOMMAND: &str = "__worker";
/// The line that ends the worker. Any other shows that its launch is still there.
pub(super) const DISMISSED: &str = "dismissed";
/// Begins a line that gives the new place of a state folder within the job's, as JSON.
pub(super) const MOVED: &str = "moved to ";
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
/// sshd may take hours to notice that its client's machine has gone.
const SILENCE_DEADLINE: Duration = Duration::from_secs(60);
const PREDECESSOR_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkerSpec {
    pub listen: SocketAddr,
    pub device: Option<DeviceKind>,
    pub takes_adapters: bool,
    pub cpu_slots: u32,
    pub kind: Kind,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Kind {
    /// It sees the launch's files, caches nothing, and ends with the launch.
    Child { keys: Keys },
    /// Likewise on a node of Slurm's. It reads its keys, since srun's streams are not encrypted.
    Node { keys: PathBuf, is_restart: bool },
    /// It is like a listed worker, whose ranks outlive the launch by their lease. Its keys never
    /// reach its disk.
    Remote { keys: Keys },
}

/// `tasks` are the names in the registry of this executable's ranks.
pub fn serve(state_dir: &Path, tasks: Vec<String>) -> Result<()> {
    let spec =
        std::io::stdin().lines().next().and_then(|line| serde_json::from_str(&line.ok()?).ok());
    let WorkerSpec { listen, device, takes_adapters, cpu_slots, kind } =
        spec.context("only coord can start this")?;
    let (moves, state_moves) = std::sync::mpsc::channel();
    let mut launch = Launch::listen(matches!(kind, Kind::Remote { .. }), moves);
    let (keys, cache_gib) = match kind {
        Kind::Child { keys } => (keys, 0),
        Kind::Node { keys, is_restart } => {
            // The doctor's temporary folder may be one that the nodes do not share.
            if let Some(parent) = state_dir.parent().filter(|_| !is_restart) {
                let _ = std::fs::create_dir_all(parent);
            }
            (Keys::load(&keys, Role::Worker)?, 0)
        }
        Kind::Remote { keys } => (keys, DEFAULT_CACHE_GIB),
    };
    if launch.is_remote && !outlast_predecessor(state_dir, listen, &mut launch)? {
        return Ok(());
    }
    let settings = Settings {
        listen,
        state_dir: state_dir.into(),
        state_moves: (!launch.is_remote).then_some(state_moves),
        keys,
        offer: match device {
            Some(DeviceKind::Cpu) => Offer::CpuSlots(cpu_slots),
            Some(DeviceKind::Cuda) => Offer::Cuda,
            Some(DeviceKind::Wgpu) => Offer::Wgpu { software_slots: cpu_slots },
            None => Offer::Any { takes_adapters, cpu_slots },
        },
        cache_bytes: u64::from(cache_gib) << 30,
        keeps_cache: false,
        is_stream_only: false,
        tasks,
    };
    coord_worker::serve(settings, None, Some(Box::pin(launch.end())))
}

/// The worker of an earlier launch may still keep orphans at this address. It then serves this
/// launch too. Returns whether it has gone while this launch still needs a worker.
fn outlast_predecessor(state_dir: &Path, address: SocketAddr, launch: &mut Launch) -> Result<bool> {
    let mut is_needed = true;
    if coord_worker::is_in_use(state_dir) {
        writeln!(std::io::stdout(), "{LISTENING}{address}")?;
        let departure = async {
            while coord_worker::is_in_use(state_dir) {
                tokio::time::sleep(PREDECESSOR_POLL).await;
            }
        };
        coord_os::runtime::block_on(async {
            tokio::select! {
                () = departure => {}
                _ = launch.end() => is_needed = false,
            }
            Ok(())
        })?;
    }
    Ok(is_needed)
}

fn open_moved(line: &str) -> Option<OpenFolder> {
    let path: OsString = serde_json::from_str(line.strip_prefix(MOVED)?).ok()?;
    OpenFolder::open(Path::new(&path)).ok()
}

struct Launch {
    lines: mpsc::UnboundedReceiver<String>,
    is_remote: bool,
}

impl Launch {
    fn listen(is_remote: bool, moves: std::sync::mpsc::Sender<OpenFolder>) -> Self {
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for line in std::io::stdin().lines().map_while(Result::ok) {
                // It is opened at once, before its name can go to another job's folder.
                let _ = open_moved(&line).map(|folder| moves.send(folder));
                let _ = sender.send(line);
            }
        });
        Self { lines, is_remote }
    }

    async fn end(&mut self) -> Shutdown {
        loop {
            match tokio::time::timeout(SILENCE_DEADLINE, self.lines.recv()).await {
                Ok(Some(line)) if line == DISMISSED => return Shutdown::SaveAndExit,
                Ok(None) | Err(_) if self.is_remote => return Shutdown::WhenIdle,
                Ok(None) => return Shutdown::SaveAndExit,
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }
}
