//! The daemon that offers a host's devices and supervises its ranks.

mod cache;
mod code_copy;
mod daemon;
mod devices;
mod doctor;
mod gpu_monitor;
mod host;
mod job;
mod metrics;
mod nccl_settings;
pub mod orphans;
mod process;
#[cfg_attr(not(target_os = "linux"), path = "no_programs.rs")]
mod programs;
mod replies;
mod service;
mod state;
mod store;
mod supervisor;
#[cfg_attr(windows, path = "no_systemd.rs")]
mod systemd;
mod transfers;
mod uncollected;

use std::net::SocketAddr;
use std::path::PathBuf;

use coord_os::folder::OpenFolder;
use coord_transport::Keys;

pub use daemon::{DEFAULT_CACHE_GIB, LISTENING, serve};
pub use devices::{Offer, print_devices};
pub use doctor::RING_SUBCOMMAND;
pub use gpu_monitor::print_gpu_stats;
pub use metrics::serve_metrics;
pub use programs::reap;
pub use state::is_in_use;
pub use uncollected::holds_uncollected;

/// The hidden subcommands by which a worker runs its own executable: as a rank, and to call
/// [`print_devices`].
pub const RANK_SUBCOMMAND: &str = "__rank";
pub const PROBE_SUBCOMMAND: &str = "__probe";
/// And to call [`print_gpu_stats`].
pub const MONITOR_SUBCOMMAND: &str = "__monitor";
/// And to call [`reap`], as the parent of a user's program.
pub const REAPER_SUBCOMMAND: &str = "__reap";

pub struct Settings {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    /// A state folder within a job's folder is made again by that job's launch, and not by the
    /// worker. It arrives here whenever that has happened, or it has moved.
    pub state_moves: Option<std::sync::mpsc::Receiver<OpenFolder>>,
    pub keys: Keys,
    pub offer: Offer,
    pub cache_bytes: u64,
    /// Whether the cache outlasts the worker.
    pub keeps_cache: bool,
    /// Whether weights and data go through the coordinator even where they could go directly.
    pub is_stream_only: bool,
    /// The names in the task registry of this executable's ranks.
    pub tasks: Vec<String>,
}

/// How a worker is to stop.
#[derive(Clone, Copy, PartialEq)]
pub enum Shutdown {
    /// The coordinator takes the ranks out between two steps.
    Drain,
    /// The ranks halt and save to the state folder.
    SaveAndExit,
    /// It serves on until no job holds it.
    WhenIdle,
}
