//! A worker that one job has started for itself, as seen from within. It reads an [`Order`] from
//! its standard input, and then listens there for the job's end.

use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coord_model::Registry;
use coord_os::folder::OpenFolder;
use coord_transport::{Keys, Role};
use coord_worker::{Offer, Settings, Shutdown};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::cli::worker::{DEFAULT_CACHE_GIB, LISTENING};
use coord_config::flags::Device;

pub const SUBCOMMAND: &str = "__worker";
/// The line that ends the worker. Any other shows that its launch is still there.
pub const DISMISSED: &str = "dismissed";
/// Begins a line that gives the new place of a state folder within the job's, as JSON.
pub const MOVED: &str = "moved to ";
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
/// sshd may take hours to notice that its client's machine has gone.
const SILENCE_DEADLINE: Duration = Duration::from_secs(60);
const PREDECESSOR_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub listen: SocketAddr,
    pub device: Device,
    pub cpu_slots: u32,
    pub kind: Kind,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Kind {
    /// It sees the launch's files, caches nothing, and ends with the launch.
    Child { keys: Keys },
    /// Likewise on a node of Slurm's. It reads its keys, since srun's streams are not encrypted.
    Node { keys: PathBuf, is_restart: bool },
    /// It is like a listed worker, whose ranks outlive the launch by their lease. Its keys never
    /// reach its disk.
    Far { keys: Keys },
}

pub fn serve(state_dir: &Path, registry: &Registry) -> Result<()> {
    let order =
        std::io::stdin().lines().next().and_then(|line| serde_json::from_str(&line.ok()?).ok());
    let Order { listen, device, cpu_slots, kind } = order.context("only coord can start this")?;
    let (moves, state_moves) = std::sync::mpsc::channel();
    let mut launch = Launch::listen(matches!(kind, Kind::Far { .. }), moves);
    let (keys, cache_gib) = match kind {
        Kind::Child { keys } => (keys, 0),
        Kind::Node { keys, is_restart } => {
            // The doctor's temporary folder may be one that the nodes do not share.
            if let Some(parent) = state_dir.parent().filter(|_| !is_restart) {
                let _ = std::fs::create_dir_all(parent);
            }
            (Keys::load(&keys, Role::Worker)?, 0)
        }
        Kind::Far { keys } => (keys, DEFAULT_CACHE_GIB),
    };
    if launch.is_far && !outlast_predecessor(state_dir, listen, &mut launch)? {
        return Ok(());
    }
    let settings = Settings {
        listen,
        state_dir: state_dir.into(),
        state_moves: (!launch.is_far).then_some(state_moves),
        keys,
        offer: match device {
            Device::Cpu => Offer::CpuSlots(cpu_slots),
            Device::Cuda => Offer::RequiredGpus,
            Device::Auto => Offer::GpusElseCpuSlots(cpu_slots),
        },
        cache_bytes: u64::from(cache_gib) << 30,
        keeps_cache: false,
        tasks: registry.names(),
    };
    crate::cli::worker::serve(settings, None, Some(Box::pin(launch.end())))
}

/// Says why the worker could not start, to a user who never gave it `--listen` or `--state_dir`.
pub fn without_flags(error: anyhow::Error, listen: SocketAddr, state_dir: &Path) -> anyhow::Error {
    let Some(cause) = error.root_cause().downcast_ref::<std::io::Error>() else { return error };
    if std::net::TcpListener::bind(listen).is_err() {
        return anyhow!(
            "cannot listen on port {} ({cause}). If a coord-worker runs there already, leave out \
             --ssh. Otherwise give the host another port= in the hosts file",
            listen.port()
        );
    }
    let folder = state_dir.parent().unwrap_or(state_dir).display();
    anyhow!("cannot make the worker's folder in {folder} ({cause}). Check that you may write there")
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
        crate::runtime::block_on(async {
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
    is_far: bool,
}

impl Launch {
    fn listen(is_far: bool, moves: std::sync::mpsc::Sender<OpenFolder>) -> Self {
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for line in std::io::stdin().lines().map_while(Result::ok) {
                // It is opened at once, before its name can go to another job's folder.
                let _ = open_moved(&line).map(|folder| moves.send(folder));
                let _ = sender.send(line);
            }
        });
        Self { lines, is_far }
    }

    async fn end(&mut self) -> Shutdown {
        loop {
            match tokio::time::timeout(SILENCE_DEADLINE, self.lines.recv()).await {
                Ok(Some(line)) if line == DISMISSED => return Shutdown::SaveAndExit,
                Ok(None) | Err(_) if self.is_far => return Shutdown::WhenIdle,
                Ok(None) => return Shutdown::SaveAndExit,
                Ok(Some(_)) | Err(_) => {}
            }
        }
    }
}
